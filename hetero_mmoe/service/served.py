"""The model that a service answers with, compiled, and with its users' histories."""

import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.prepare.newer_tables import TableFiles, table_number
from hetero_mmoe.errors import InputError
from hetero_mmoe.inference.loading import opened
from hetero_mmoe.inference.predictor import Kept, Predictor
from hetero_mmoe.service import bodies, posted
from hetero_mmoe.service.database import Database
from hetero_mmoe.service.examples import examples
from hetero_mmoe.service.histories import Found, Histories
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import column_of

_MOST_LOST_SHARE = 0.1  # of a side table's rows, from one reload to the next
_FEW_ROWS = 2  # which even the smallest table may lose


class Answered(NamedTuple):
    rows: pa.Table
    history: Found | None  # unless the request brought its own, or needed none
    unknown_ids: Counter[str]


class Served:
    """Once started it never changes, so a request that began with it can finish while another takes its place."""

    def __init__(self, path: Path, tables: TableFiles, database: Database, without_log: bool = False) -> None:
        self.notices = list[str]()
        self._predictor = Predictor(*opened(Path(os.path.realpath(path)), tables, self.notices.append))
        self._featuriser = self._predictor.featuriser
        self._tables = tables
        self._database = database
        self._without_log = without_log
        self._histories = Histories(self._predictor, database)
        self.model = self._predictor.identity.hex()
        self.examples = examples(self._featuriser)
        self.counted_fields = [name for name, known in self._featuriser.known_ids.items() if known.ids is not None]

    def start(self) -> None:
        """Makes it ready for requests. Until then it has not touched the database."""
        self.notices += self._histories.join_database(self._without_log)
        self._predictor.compile()

    def refuse_shrunken_tables(self, in_use: "Served") -> None:
        """A file that is still being written, or whose export broke off, is a valid table with too few rows."""
        before = in_use._table_sizes()
        for name, rows in self._table_sizes().items():
            if before[name] - rows > max(_MOST_LOST_SHARE * before[name], _FEW_ROWS):
                raise InputError(
                    f"{self._tables[name]} has {rows:,} rows, and the {name} in use has {before[name]:,}. If it is "
                    'still being written, reload once it is whole. If it is right, POST /reload with {"force": true}.'
                )

    def check_log(self) -> None:
        self._histories.has_log()

    def score(self, body: bodies.Score) -> Answered:
        """Answers a `Rank` too."""
        found = None
        unknown = Counter[str]()

        def stored(user: int, cutoff: int) -> Kept:
            nonlocal found
            found = self._histories.before(user, cutoff)
            return found.kept

        candidates = ObjectTable(body.candidates, "candidates", body.context)
        history = self._predictor.from_rows(body.events, body.impressions, unknown) if _has_history(body) else stored
        if isinstance(body, bodies.Rank):
            rows = self._predictor.ranked(candidates, history, body.by, body.bid, unknown)
        else:
            rows = self._predictor.scored(candidates, history, unknown)
        return Answered(rows, found, unknown)

    def recommend(self, body: bodies.Recommend) -> Answered:
        found = None
        unknown = Counter[str]()

        def kept() -> Kept:
            nonlocal found
            if _has_history(body):
                return self._predictor.of_one_user(body.events, body.impressions, unknown)
            found = self._histories.before(self._predictor.user_key(body.user, unknown), LATEST)
            return found.kept

        rows = self._predictor.recommended(body.k, kept)
        return Answered(rows, found, unknown)

    def add(self, body: bodies.Events) -> dict[str, Any]:
        unknown = Counter[str]()
        entries = posted.as_entries(self._featuriser, body.events or [], body.impressions or [], unknown)
        added = self._database.append(entries) if entries else 0
        return {"added": added, "repeated": sum(map(len, entries.values())) - added, "unknown_ids": unknown}

    def forget(self, body: bodies.Forget) -> dict[str, Any]:
        table = ObjectTable({"user": body.users}, "users")
        texts = column_of(table, "user", self._featuriser.description.notation).ids("user", is_user=True)
        users = self._featuriser.user_fingerprints(texts).tolist()
        if ids.MISSING in users:
            raise InputError(f"users, row {users.index(ids.MISSING) + 1} is no user. Fill it, or leave it out.")
        as_written = ids.fingerprint(texts).tolist()  # under which a model that spells ids otherwise has kept them
        had_history = self._histories.erase({*users, *as_written})
        found = {user for user, key in zip(users, as_written, strict=True) if {user, key} & had_history}
        return {"forgotten": len(found), "not_found": len(set(users) - found), "notices": self._database.scrub()}

    def _table_sizes(self) -> dict[str, int]:
        description = self._featuriser.description
        return {name: len(self._featuriser.sides[table_number(description, name)]["key"]) for name in self._tables}


def _has_history(body: bodies.WithHistory) -> bool:
    return body.events is not None or body.impressions is not None

"""The model that a service answers with, compiled, and with its users' histories."""

import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.prepare.newer_tables import TableFiles, table_number
from hetero_mmoe.data.prepare.table_losses import Contents, count_contents, describe_losses
from hetero_mmoe.errors import InputError
from hetero_mmoe.service import bodies, posted
from hetero_mmoe.service.database import Database
from hetero_mmoe.service.examples import examples
from hetero_mmoe.service.histories import Found, Histories
from hetero_mmoe.service.spellings import keys_by_person, regroup_journals
from hetero_mmoe.serving.loading import opened
from hetero_mmoe.serving.predictor import Kept, Predictor
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import column_of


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
        regroup_journals(self._featuriser, self._database)  # last, since the model in use may group them otherwise

    def refuse_broken_tables(self, in_use: "Served") -> None:
        for name, path in self._tables.items():
            losses = describe_losses(in_use._table_contents(name), self._table_contents(name))
            if losses:
                raise InputError(
                    f"Beside the {name} in use, {path} {'; and '.join(losses)}. If it is broken or still being "
                    'written, reload once it is whole. If it is right, POST /reload with {"force": true}.'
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
        chunk = column_of(table, "user", self._featuriser.description.notation)
        texts = chunk.ids("user", is_user=True).to_pylist()
        if None in texts:
            raise InputError(f"users, row {texts.index(None) + 1} is no user. Fill it, or leave it out.")
        regroup_journals(self._featuriser, self._database)  # a replica with another model may have posted meanwhile
        people = keys_by_person(self._featuriser, self._database, texts)
        had_history = self._histories.erase(set().union(*people))
        found = sum(not keys.isdisjoint(had_history) for keys in people)
        return {"forgotten": found, "not_found": len(people) - found, "notices": self._database.scrub()}

    def _table_contents(self, name: str) -> Contents:
        description = self._featuriser.description
        number = table_number(description, name)
        return count_contents(description, number, self._featuriser.sides[number])


def _has_history(body: bodies.WithHistory) -> bool:
    return body.events is not None or body.impressions is not None

"""The model that a service answers with, compiled, and with its users' histories."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.prepare.newer_tables import TableFiles
from hetero_mmoe.inference.loading import opened
from hetero_mmoe.inference.predictor import Kept, Predictor
from hetero_mmoe.service import bodies, journal
from hetero_mmoe.service.database import Database
from hetero_mmoe.service.examples import examples
from hetero_mmoe.service.histories import Found, Histories
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import column_of


class Answered(NamedTuple):
    rows: pa.Table
    history: Found | None  # unless the request brought its own, or needed none


class Served:
    """It never changes, so a request that began with it can finish while another takes its place."""

    def __init__(self, path: Path, tables: TableFiles, database: Database) -> None:
        self.notices = list[str]()
        self._predictor, self._database = (
            Predictor(*opened(Path(os.path.realpath(path)), tables, self.notices.append)),
            database,
        )
        self.model, self.examples = self._predictor.identity.hex(), examples(self._predictor.featuriser)
        self._histories = Histories(self._predictor, database)
        self.notices += self._histories.notices
        self._predictor.compile()
        database.use(self.model)

    def score(self, body: bodies.Score) -> Answered:
        """Answers a `Rank` too."""
        found = None

        def stored(user: int, cutoff: int) -> Kept:
            nonlocal found
            return (found := self._histories.before(user, cutoff)).kept

        candidates = ObjectTable(body.candidates, "candidates", body.context)
        history = self._predictor.from_rows(body.events, body.impressions) if _has_history(body) else stored
        if isinstance(body, bodies.Rank):
            return Answered(self._predictor.ranked(candidates, history, body.by, body.bid), found)
        return Answered(self._predictor.scored(candidates, history), found)

    def recommend(self, body: bodies.Recommend) -> Answered:
        found = None

        def kept() -> Kept:
            nonlocal found
            if _has_history(body):
                return self._predictor.of_one_user(body.events, body.impressions)
            chunk = column_of(ObjectTable([{"user": body.user}], "the request"), "user", description.notation)
            (user,) = ids.fingerprint(chunk.ids("user", is_user=True)).tolist()
            return (found := self._histories.before(user, LATEST)).kept

        description = self._predictor.description
        return Answered(self._predictor.recommended(body.k, kept), found)

    def add(self, body: bodies.Events) -> dict[str, Any]:
        entries = journal.as_entries(self._predictor.featuriser, body.events or [], body.impressions or [])
        added = self._database.append(entries) if entries else 0
        return {"added": added, "repeated": sum(map(len, entries.values())) - added}


def _has_history(body: bodies.Body) -> bool:
    return body.events is not None or body.impressions is not None

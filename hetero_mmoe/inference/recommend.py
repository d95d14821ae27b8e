"""Batch recommendation: the best items of the whole catalogue for each user, as a table."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from hetero_mmoe import files, outputs
from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.history import visible_range
from hetero_mmoe.data.prepare.build import as_trained, build_for_scoring
from hetero_mmoe.data.prepare.newer_tables import TableFiles, newer_tables
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError
from hetero_mmoe.inference.item_scoring import CatalogueScorer
from hetero_mmoe.inference.predict import Scored
from hetero_mmoe.inference.top_items import check_k, top_k
from hetero_mmoe.saved_model import best_model
from hetero_mmoe.table_writer import check_name, table_writer, without_formula
from hetero_mmoe.tables.cells import each_distinct
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader
from hetero_mmoe.workdir import open_workdir

_SCHEMA = pa.schema({"user": pa.string(), "rank": pa.int64(), "item": pa.string(), "score": pa.float32()})
_USERS_AT_A_TIME = 2**17


def recommend(
    workdir: Path,
    output: Path,
    k: int = 10,
    users: str | None = None,
    events: Sequence[str] = (),
    notify: Callable[[str], object] = lambda _: None,
    notation: Notation | None = None,
    tables: TableFiles | None = None,
) -> Scored:
    """Writes the `k` best items for each of the table `users`, by default for all that have events.

    Histories come from the tables `events`, by default from the model's own. Returns the number of users, and of
    those with no history. `tables` are newer copies of side tables.
    """
    check_k(k)
    check_name(output)
    for table in filter(None, (users, *events, *(tables or {}).values())):
        outputs.check_not_input(output, str(table))
    run, notation = open_workdir(workdir), notation or Notation()
    if not run.store.description.recommends:
        raise InputError(f"The model in {workdir} has no `next_item` task, so it cannot recommend. Use `predict`.")
    outputs.check_table(output, _SCHEMA.names, ("rank", "score"))
    own = run.next_item_run()
    params, events = best_model(own.path), [str(files.expanded(table)) for table in events]
    newer = newer_tables(run.store, tables or {}, notation)
    catalogue, names = newer.catalogue(own.store.recommended, run.store.texts(own.store.recommended))
    base, listed = (
        dataclasses.replace(x.store, sides=newer.sides, pools=newer.pools, catalogue=catalogue) for x in (run, own)
    )
    with files.scratch() as scratch, table_writer(output, _SCHEMA) as write:
        log, notices = build_for_scoring(base, None, events, notation, scratch)
        for notice in newer.notices + notices:
            notify(notice)
        who = _users(run.store, [str(files.expanded(users))] if users else events, notation)
        start, end = visible_range(log.events, ids.fingerprint(who), np.full(len(who), LATEST)).values()
        scorer = CatalogueScorer(own, listed, log)
        items, as_text = scorer.items(params, LATEST), output.suffix.lower() != ".parquet"
        for first in range(0, len(who), _USERS_AT_A_TIME):
            part = start[first : first + _USERS_AT_A_TIME], end[first : first + _USERS_AT_A_TIME]
            vectors = scorer.users(params, *part)
            for group in scorer.groups(*part):
                user, rank, item, score = top_k(items.scores(vectors[group], scorer.own(*(x[group] for x in part))), k)
                texts = (x.cast(pa.string()) for x in (who.take(first + group[user]), names.take(item)))
                whose, which = (each_distinct(x, without_formula) if as_text else x for x in texts)
                write(pa.record_batch([whose, rank, which, score], _SCHEMA))
    return Scored(len(who), int((start == end).sum()))


def _users(store: Store, tables: Sequence[str], notation: Notation) -> pa.Array:
    """Returns the distinct users of `tables` in their order. With no table, those of the store, sorted."""
    if not tables:
        users = store.events["user"]
        return store.texts(users[1:][users[1:] != users[:-1]]).sort()
    column, history, found = str(store.description.user), store.description.history, [pa.array([], pa.string())]
    for table in tables:
        source = as_trained(store, (history and history.events) or store.description.impressions, table, notation)
        found += [chunk.ids(column, is_user=True).unique().cast(pa.string()) for chunk in Reader(source).read([column])]
    return pa.chunked_array(found).unique().drop_null()

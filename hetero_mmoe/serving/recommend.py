"""Batch recommendation: the best items of the whole catalogue for each user, as a table."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.history import visible_range
from hetero_mmoe.data.known_ids import known_ids
from hetero_mmoe.data.prepare.newer_tables import TableFiles, newer_tables
from hetero_mmoe.data.prepare.scoring_log import as_trained, build_for_scoring
from hetero_mmoe.data.prepare.table_ids import Respeller
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.unknown_ids import describe_unknown
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer
from hetero_mmoe.next_item.pretraining import open_next_item_run
from hetero_mmoe.next_item.top_items import check_k, top_k
from hetero_mmoe.serving.predict import Scored
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.saved_model import best_model
from hetero_mmoe.storage.table_writer import check_name, table_writer
from hetero_mmoe.storage.workdir import open_workdir
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader, Source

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
    own = open_next_item_run(run)
    params, events = best_model(own.path), [str(files.expanded(table)) for table in events]
    known = known_ids(run.store)
    newer = newer_tables(run.store, tables or {}, notation, known)
    catalogue, names = newer.catalogue(own.store.recommended, run.store.texts(own.store.recommended))
    base, listed = (
        dataclasses.replace(x.store, sides=newer.sides, pools=newer.pools, catalogue=catalogue) for x in (run, own)
    )
    with files.scratch() as scratch, table_writer(output, _SCHEMA, notify) as write:
        asked = _table_of_users(run.store, str(files.expanded(users)), notation) if users else None
        log, notices, respeller = build_for_scoring(base, known, None, events, notation, scratch, asked)
        sources = [asked] if asked else [_table_of_users(run.store, table, notation) for table in events]
        who, fingerprints = _users(run.store, sources, respeller)
        if asked:
            notices += describe_unknown(run.store.description, known, {"user": fingerprints}, {}, "users")
        for notice in newer.notices + notices:
            notify(notice)
        start, end = visible_range(log.events, fingerprints, np.full(len(who), LATEST)).values()
        scorer = CatalogueScorer(own, listed, log)
        items = scorer.items(params, LATEST)
        for first in range(0, len(who), _USERS_AT_A_TIME):
            part = start[first : first + _USERS_AT_A_TIME], end[first : first + _USERS_AT_A_TIME]
            vectors = scorer.users(params, *part)
            for group in scorer.groups(*part):
                user, rank, item, score = top_k(items.scores(vectors[group], scorer.own(*(x[group] for x in part))), k)
                whose = who.take(first + group[user]).cast(pa.string())
                which = names.take(item).cast(pa.string())
                write(pa.record_batch([whose, rank, which, score], _SCHEMA))
    return Scored(len(who), int((start == end).sum()))


def _table_of_users(store: Store, table: str, notation: Notation) -> Source:
    history = store.description.history
    return as_trained(store, (history and history.events) or store.description.impressions, table, notation)


def _users(
    store: Store, tables: Sequence[Source], respeller: Respeller
) -> tuple[pa.Array, UInt64[np.ndarray, " users"]]:
    """Returns the distinct users of `tables`, in their order and as they are written there, and their fingerprints.

    With no table, they are those of the store, sorted.
    """
    if not tables:
        users = store.events["user"]
        names = store.texts(users[1:][users[1:] != users[:-1]]).sort()
        return names, ids.fingerprint(names)
    column = str(store.description.user)
    written = [pa.array([], pa.string())]
    fingerprints = [np.zeros(0, np.uint64)]
    for table in tables:
        for chunk in Reader(table).read([column]):
            names = chunk.ids(column, is_user=True).unique().drop_null().cast(pa.string())
            written.append(names)
            fingerprints.append(ids.fingerprint(respeller(chunk, column, names)))
    users = np.concatenate(fingerprints)
    first = np.sort(np.unique(users, return_index=True)[1])
    return pa.concat_arrays(written).take(first), users[first]

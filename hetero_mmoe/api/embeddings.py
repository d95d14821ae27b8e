"""The vectors that a model has learned for ids."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Float32, UInt64

from hetero_mmoe import compiling
from hetero_mmoe.batch import Field
from hetero_mmoe.data.ids import fingerprint, halves
from hetero_mmoe.data.known_ids import id_columns, known_ids, with_side_keys
from hetero_mmoe.data.prepare.scoring_log import as_trained
from hetero_mmoe.data.prepare.table_ids import IN_THE_DESCRIPTION, Respeller, match_tables
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.unknown_ids import describe_unknown
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tables.frames import FrameTable, tabulate_ids
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader


def embed_ids(
    workdir: Workdir, module: Any, params: Params, name: str, ids: Any, notify: Callable[[str], object]
) -> Float32[np.ndarray, "ids width"]:
    """Returns the vector that the field `name` has for each id. `notify` hears of ids that training never met."""
    field = _find_field(workdir.fitted.fields, name)
    fingerprints = _read_ids(workdir.store, name, tabulate_ids(ids, name, "ids"), notify)
    cells = halves(workdir.fitted.apply_vocabulary(field, fingerprints))
    if field.kind == "ids":
        cells = cells[:, None]  # a list of one id in each cell

    def embed(bound: Any) -> Any:
        return bound.embed_fields("candidates", {name: cells}, {})[name]

    variables = {"params": unflatten_dict(params, sep="/")}
    return np.array(compiling.exact(module.apply)(variables, method=embed), np.float32)


def _find_field(fields: Iterable[Field], name: str) -> Field:
    by_name = {field.name: field for field in fields if field.kind in ("id", "ids")}
    if name not in by_name:
        raise InputError(f"The model has no field {name!r} of kind `id` or `ids`. {suggest(name, by_name)}")
    return by_name[name]


def _read_ids(
    store: Store, name: str, table: FrameTable, notify: Callable[[str], object]
) -> UInt64[np.ndarray, " ids"]:
    """Returns the ids' fingerprints, after they are matched to the spelling of training, as `predict` matches them."""
    description = store.description
    source = as_trained(store, description.impressions, table, Notation())
    known = known_ids(store)
    matchable = with_side_keys(known, description, store.sides)
    renames, notices = match_tables(description, {source: [name]}, matchable, IN_THE_DESCRIPTION)
    respell = Respeller(renames)
    parts = [np.zeros(0, np.uint64)]
    for chunk in Reader(source).read([name]):
        parts.append(fingerprint(respell(chunk, name, chunk.ids(name, is_user=name == description.user))))
    fingerprints = np.concatenate(parts)

    slot = id_columns(description).get(name)
    if slot:
        notices += describe_unknown(description, known, {slot: fingerprints}, {}, "list")
    for notice in notices:
        notify(notice)
    return fingerprints

"""What a warm start adds to the fitted fields: new features, new tasks and new ids."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.batch import Field
from hetero_mmoe.config import Config
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.fitted import Fitted, fit, id_tallies
from hetero_mmoe.data.id_tables import megabytes
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.tally import Tally, merged


def extended(old: Fitted, new: list[str], store: Store, config: Config) -> Fitted:
    """Returns `old` unchanged, followed by the `new` features and any new task, and with new ids in vocabularies."""
    fields = tuple(_grown(old, field, store, config) for field in old.fields)
    vocabularies = {field.name: vocabulary for field, vocabulary in fields if vocabulary}
    fitted = dataclasses.replace(old, fields=tuple(field for field, _ in fields), vocabularies=vocabularies)
    if not new and not _new_amounts(old, store.description):
        return fitted
    fresh = fit(store, config)
    added = (dataclasses.replace(field, is_added=True, common=()) for field in fresh.fields if field.name in new)
    by_name = {
        key: getattr(fitted, key) | {name: x for name, x in getattr(fresh, key).items() if name in new}
        for key in ("knots", "centres", "scales", "widths", "vocabularies", "training_only")
    }
    return dataclasses.replace(fitted, fields=(*fitted.fields, *added), means=fresh.means | old.means, **by_name)


def without_ids(fitted: Fitted, erased: Mapping[str, UInt64[np.ndarray, " ids"]]) -> Fitted:
    """Returns what is fitted without those ids in the vocabularies. A warm start then leaves their vectors behind."""
    vocabularies = dict(fitted.vocabularies)
    for field in fitted.fields:
        if field.name in vocabularies and field.name in erased and not field.common:
            known = np.array(vocabularies[field.name], np.uint64)
            vocabularies[field.name] = np.setdiff1d(known, erased[field.name]).tolist()
    return dataclasses.replace(fitted, vocabularies=vocabularies)


def _new_amounts(old: Fitted, description: Description) -> bool:
    return not description.next_item and any(not x.is_binary and x.name not in old.means for x in description.tasks)


def _grown(old: Fitted, field: Field, store: Store, config: Config) -> tuple[Field, list[int]]:
    """Returns a field with room for its new ids, within the memory limit, and its vocabulary if it has one."""
    if (known := old.vocabularies.get(field.name)) is None or field.common:  # `common` names rows, which must stay
        return field, known or []
    met = merged(id_tallies(store, field, min(old.widths.get(field.name, 1), config.data.max_ids)))
    new, embedding = Tally(*(x[~np.isin(met.ids, np.array(known, np.uint64))] for x in met)), config.model.embedding
    while field.buckets <= len(known) + len(new.ids) and 2 * megabytes(field) <= embedding.megabytes * (
        not embedding.buckets
    ):
        field = dataclasses.replace(field, buckets=2 * field.buckets)
    vocabulary = sorted(known + new.most_common(field.buckets - 1 - len(known)))
    return dataclasses.replace(field, size=max(field.size, len(vocabulary) + 1)), vocabulary

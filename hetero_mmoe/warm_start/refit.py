"""What a warm start adds to the fitted fields: new features, new tasks and new ids."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.batch import Field
from hetero_mmoe.config import Config
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.fitting import TrainingCells, fit
from hetero_mmoe.data.id_tables import count_megabytes
from hetero_mmoe.data.prepare.row_source import find_row_source
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.tally import Tally, merge_tallies

_FITTED_BY_FEATURE = ("knots", "centres", "scales", "widths", "vocabularies", "training_only")


def extend_fitted(old: Fitted, new_features: list[str], store: Store, config: Config) -> Fitted:
    """Returns `old` unchanged, followed by the new features and any new task, and with new ids in vocabularies."""
    fields = []
    vocabularies = {}
    for old_field in old.fields:
        field, vocabulary = _grow_vocabulary(old, old_field, store, config)
        fields.append(field)
        if vocabulary:
            vocabularies[field.name] = vocabulary
    grown = dataclasses.replace(old, fields=tuple(fields), vocabularies=vocabularies)
    if not new_features and not _has_new_amounts(old, store.description):
        return grown

    fresh = fit(store, config)
    for field in fresh.fields:
        if field.name in new_features:
            fields.append(dataclasses.replace(field, is_added=True, common=()))
    by_feature = {}
    for key in _FITTED_BY_FEATURE:
        added = {name: value for name, value in getattr(fresh, key).items() if name in new_features}
        by_feature[key] = getattr(grown, key) | added
    return dataclasses.replace(grown, fields=tuple(fields), means=fresh.means | old.means, **by_feature)


def remove_ids(fitted: Fitted, erased: Mapping[str, UInt64[np.ndarray, " ids"]]) -> Fitted:
    """Returns what is fitted without those ids in the vocabularies. A warm start then leaves their vectors behind."""
    vocabularies = dict(fitted.vocabularies)
    for field in fitted.fields:
        if field.name in vocabularies and field.name in erased and not field.common:
            known = np.array(vocabularies[field.name], np.uint64)
            vocabularies[field.name] = np.setdiff1d(known, erased[field.name]).tolist()
    return dataclasses.replace(fitted, vocabularies=vocabularies)


def _has_new_amounts(old: Fitted, description: Description) -> bool:
    """A task that is an amount needs its mean to be fitted."""
    tasks = find_row_source(description).labelled_tasks
    return any(not task.is_binary and task.name not in old.means for task in tasks)


def _grow_vocabulary(old: Fitted, field: Field, store: Store, config: Config) -> tuple[Field, list[int]]:
    """Returns a field with room for its new ids, within the memory limit, and its vocabulary if it has one."""
    known = old.vocabularies.get(field.name)
    if known is None:
        return field, []
    if field.common:  # which names rows of the table, so those must stay where they are
        return field, known
    width = min(old.widths.get(field.name, 1), config.data.max_ids)
    met = merge_tallies(TrainingCells(store).tally_ids(field, width))
    is_new = ~np.isin(met.ids, np.array(known, np.uint64))
    new = Tally(*(column[is_new] for column in met))

    embedding = config.model.embedding
    if not embedding.buckets:  # a size that the user chose is kept
        while field.buckets <= len(known) + len(new.ids) and 2 * count_megabytes(field) <= embedding.megabytes:
            field = dataclasses.replace(field, buckets=2 * field.buckets)
    vocabulary = sorted(known + new.most_common(field.buckets - 1 - len(known)))
    return dataclasses.replace(field, size=max(field.size, len(vocabulary) + 1)), vocabulary

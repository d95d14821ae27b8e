"""The categories that a model met in training, and those of people to score, which may be spelled otherwise."""

import dataclasses
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from hetero_mmoe.campaign.features import Feature, Values
from hetero_mmoe.data.id_matching import KnownColumn, match_ids
from hetero_mmoe.data.ids import positions
from hetero_mmoe.data.spelling import Spelling
from hetero_mmoe.selection.blocks import is_present
from hetero_mmoe.selection.cells import as_category
from hetero_mmoe.tables.cells import folded_categories


def record_categories(feature: Feature, values: Values, texts: Collection[str]) -> Feature:
    """Returns the feature with all its `values` in training, and with the way in which its `texts` are spelled."""
    spelling = Spelling.of(folded_categories(pa.array(texts, pa.string())))
    known = np.unique(values[is_present(values)]).tolist()
    return dataclasses.replace(feature, known=known, spelling=dataclasses.asdict(spelling))


def match_categories(feature: Feature, values: Values, texts: Collection[str], path: str) -> tuple[Values, list[str]]:
    """Returns the values as training spelled them, and notices. `texts` are the distinct ones behind the values."""
    spelling = Spelling.from_json(feature.spelling) if feature.spelling else None
    known = KnownColumn(_known_values(feature), spelling, encode=as_category)
    if known.has(list(texts)).all():
        return values, []
    overrule = f"name {feature.name!r} under `exact_ids`, or with --score in --exact_ids"
    renames, notices = match_ids(sorted(texts), known, f"{path}, column {feature.name!r}", "training", overrule)
    if not renames:
        return values, notices
    old = as_category(pa.array(renames.keys(), pa.string()))
    new = as_category(pa.array(renames.values(), pa.string()))
    order = np.argsort(old)
    at = positions(old[order], values)
    return np.where(at >= 0, new[order][at], values), notices


def count_unseen(feature: Feature, values: Values) -> int:
    """Returns how many cells have a category that training never met."""
    if not (feature.known or feature.values) and feature.shares[-2]:
        return 0  # a model from before format 3 does not know which rare categories it pooled
    return int((is_present(values) & ~np.isin(values, _known_values(feature))).sum())


def _known_values(feature: Feature) -> np.ndarray:
    return np.sort(feature.known or feature.values or feature.marks)

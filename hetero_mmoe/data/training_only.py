"""Puts the values of `training_only` features, such as an ad's position, in categories. Each gets a logit offset."""

import numpy as np
from jaxtyping import Int32

_MOST_CATEGORIES = 64


def fit_categories(values: np.ndarray) -> dict[str, list]:
    """Returns, from the training rows, the `marks` that `categorise` needs and each category's `shares` of the rows."""
    is_number = values.dtype.kind == "f"
    present = values[~np.isnan(values)] if is_number else values
    distinct, counts = np.unique(present, return_counts=True)
    if not is_number:
        marks = np.sort(distinct[np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]])
    elif len(distinct) > _MOST_CATEGORIES:
        marks = np.unique(np.nanquantile(values, np.linspace(0, 1, 16, endpoint=False), method="lower"))
    else:
        marks = distinct
    marks = marks[np.isfinite(marks)].tolist()
    rows_per_category = np.bincount(categorise(values, marks), minlength=len(marks) + 1)
    return {"marks": marks, "shares": (rows_per_category / len(values)).tolist()}


def categorise(values: np.ndarray, marks: list) -> Int32[np.ndarray, "..."]:
    """Returns the category of a number's range or of a common id. Category 0 has missing numbers and rare ids."""
    known = np.array(marks, values.dtype)
    category = np.searchsorted(known, values, side="right")
    is_known = ~np.isnan(values) if values.dtype.kind == "f" else np.isin(values, known)
    return np.where(is_known, category, 0).astype(np.int32)

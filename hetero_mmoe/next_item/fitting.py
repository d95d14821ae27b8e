"""Fits a recommender's fields to its training events."""

import dataclasses

from hetero_mmoe.config import Config
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.fitting import TrainingCells, choose_capacity, fit
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError


def fit_recommender(store: Store, config: Config) -> Fitted:
    """Fits the fields as for a ranker, and decides how many past items a user's state keeps."""
    item_name = store.description.item
    if item_name in config.data.exclude:
        raise InputError(f"Config key data.exclude lists {item_name!r}, which is the item to predict.")
    fitted = fit(store, config)
    (item,) = (field for field in fitted.fields if field.name == item_name)
    capacities = {item.name: choose_capacity(TrainingCells(store), item, config)}
    return dataclasses.replace(fitted, capacities=capacities, keeps_tokens_read=True)

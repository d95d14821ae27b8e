"""Fits a recommender's fields to its training events."""

import dataclasses

from hetero_mmoe.config import Config
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.fitting import TrainingCells, choose_capacity, fit
from hetero_mmoe.data.item_counts.settings import ItemCountSettings, choose_item_count_settings, explain_absence
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.trends import fit_trend


def fit_recommender(store: Store, config: Config, item_counts: ItemCountSettings | None = None) -> Fitted:
    """Fits the fields as for a ranker, and the trend, and decides how many past items a user's state keeps.

    `item_counts` are those of a ranker that has the same log, so that the two share them.
    """
    item_name = store.description.item
    if item_name in config.data.exclude:
        raise InputError(f"Config key data.exclude lists {item_name!r}, which is the item to predict.")
    fitted = fit(store, config)
    (item,) = (field for field in fitted.fields if field.name == item_name)
    capacities = {item.name: choose_capacity(TrainingCells(store), item, config)}
    if not explain_absence(store, config):
        settings = fit_trend(item_counts or choose_item_count_settings(store, [item.name]), store)
        fitted = dataclasses.replace(fitted, item_counts=settings.to_json())
    return dataclasses.replace(fitted, capacities=capacities, keeps_tokens_read=True)

"""A trained model, as the preparing of new data sees it."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare.build import Manifest, build_store
from hetero_mmoe.data.prepare.cache import hash_json
from hetero_mmoe.data.store import Store
from hetero_mmoe.warm_start.erasure import Users, find_ids_only_of
from hetero_mmoe.warm_start.learned_rows import LearnedRows
from hetero_mmoe.warm_start.store_builder import WarmStoreBuilder


@dataclasses.dataclass(frozen=True)
class Earlier:
    """What `datasets.load` takes as `earlier`.

    Attributes:
        store: The data that the model was trained on.
        model: A hash of the model's files, and of the users to forget.
        has_learned: Whether the model learned from the store's training rows. It did not if it comes from a warm
            start that kept its starting model.
        all_rows: Whether the new store is only to evaluate the model, with every row as a test row.
        features: The features that the model reads.
        forget: The users to erase from both logs.
    """

    store: Store
    model: str
    has_learned: bool
    all_rows: bool = False
    features: tuple[str, ...] = ()
    forget: Users = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))

    @property
    def identity(self) -> dict[str, str]:
        """What the new store depends on besides its description. The key is the flag, since messages name it."""
        flag = "--all_rows" if self.all_rows else "--init_from"
        content = hash_json([self.store.manifest["fingerprint"], self.model])
        return {flag: f"content {content}"}

    def build_store(self, description: Description, path: Path) -> Manifest:
        return build_store(description, path, self.store, functools.partial(WarmStoreBuilder, self))

    @functools.cached_property
    def erased_ids(self) -> dict[str, UInt64[np.ndarray, " ids"]]:
        """By column, the ids that are erased along with the users to forget."""
        return find_ids_only_of(self.forget, self.store)

    def learned(self, description: Description, sides: Sequence[Columns]) -> LearnedRows:
        """Returns what the model has learned, in the terms of a new log."""
        return LearnedRows(self.store, self.has_learned, self.features, description, sides)

"""The simulator, at its default settings, as the TFDS dataset `food_delivery`. A config is a table."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import tensorflow_datasets as tfds

from hetero_mmoe.config import SimulatorConfig
from hetero_mmoe.datasets.simulator import simulate

__all__ = ["FoodDelivery"]


class FoodDelivery(tfds.core.GeneratorBasedBuilder):
    """Simulated ad impressions of a food-delivery app, with their true click and order probabilities."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS: ClassVar = [
        tfds.core.BuilderConfig(name=table) for table in ("impressions", "events", "stores", "users")
    ]
    SETTINGS = SimulatorConfig()

    def __init__(self, *, file_format: str | None = None, **options: Any) -> None:
        super().__init__(file_format=file_format or "array_record", **options)  # TFRecord needs TensorFlow

    def _info(self) -> tfds.core.DatasetInfo:
        features = {field.name: _feature(field.type) for field in next(self._parts()).schema}
        return tfds.core.DatasetInfo(
            builder=self, description=self.__doc__, features=tfds.features.FeaturesDict(features)
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        rows = itertools.chain.from_iterable(part.to_pylist() for part in self._parts())
        for key, row in enumerate(rows):
            yield key, {name: np.nan if cell is None else cell for name, cell in row.items()}

    def _parts(self) -> Iterator[pa.RecordBatch]:
        return (part for table, part in simulate(self.SETTINGS) if table == self.builder_config.name)


def _feature(kind: pa.DataType) -> Any:
    if pa.types.is_list(kind):
        return tfds.features.Sequence(_feature(kind.value_type))
    if pa.types.is_string(kind):
        return tfds.features.Text()
    return np.float32 if pa.types.is_floating(kind) else np.int64

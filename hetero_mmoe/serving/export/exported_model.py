"""What an export holds of one network, from which its functions are read or rebuilt."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.serving.recommender.catalogue import ServedCatalogue
from hetero_mmoe.serving.state import StateArrays
from hetero_mmoe.tasks import Task

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ExportedModel:
    path: Path  # of the export
    jax_version: str  # that wrote it
    programs: dict[str, bytes]  # the serialised functions, by names such as `score_64`
    weights: list[np.ndarray]  # in the order of their paths
    fitted: Fitted
    blank_event: Cells
    initial_encoder_state: StateArrays
    history_length: int
    saved: dict[str, Any] | None  # the config and the code, as in a run.json. Before format 4, there is none
    weight_paths: list[str] | None  # before format 4, there are none
    tasks: tuple[Task, ...] = ()  # of a ranker
    catalogue: ServedCatalogue | None = None  # of a next-item model that recommends
    config: Config | None = None  # of a ranker's next-item model, which exports of every format have

    @property
    def is_ranker(self) -> bool:
        return bool(self.tasks)

    @property
    def weight_shapes(self) -> list[Shape]:
        return [array.shape for array in self.weights]

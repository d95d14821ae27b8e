"""What an export holds of one model, from which its functions are read or rebuilt."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetero_mmoe.config import Config
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.next_item.top_items import Items
from hetero_mmoe.serving.engine import Cells, MemoryArrays
from hetero_mmoe.tasks import Task

PLATFORMS = ("cpu", "cuda", "tpu")
CODE = "imports"  # the folder of the user's own Python files
Shape = tuple[int, ...]


@dataclass(frozen=True)
class ExportedModel:
    path: Path
    jax_version: str  # that wrote it
    programs: dict[str, bytes]  # the serialised functions, by names such as `score_64`
    fitted: Fitted
    tasks: tuple[Task, ...]  # of a ranker. A next-item model has none
    shapes: list[Shape]  # of the weights, in the order of their paths
    blank: MemoryArrays
    no_events: Cells
    items: Items | None  # of a model that recommends
    run: dict[str, Any] | None  # the config and the code, as in a run.json. Before format 4, there is none
    paths: list[str] | None  # of the weights. Before format 4, there are none
    config: Config | None  # of a ranker's next-item model, which exports of every format have

"""Decides, from the training rows, the shape of each large id field's table and whether it restarts."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from hetero_mmoe.batch import Field
from hetero_mmoe.config import Config, EmbeddingConfig, TrainConfig

FEWEST_BUCKETS = 256
_BUCKETS_FOR_AN_ID = 8
_FEWEST_COLUMNS = 4
_ROWS_TO_KEEP = 100
_CASES_TO_KEEP = 15
_RESTARTED_RATE_AND_L2 = (0.03, 1.0)
_KEPT_RATE_AND_L2 = (0.1, 10.0)


class Usage(NamedTuple):
    """How much the training rows say about a field's ids."""

    rows_per_id: float  # on average
    cases_per_id: float  # of those, the rows of the rarer class, such as clicks
    uses_per_id: float  # in rows and events

    @property
    def is_sparse(self) -> bool:
        """Whether a second epoch would teach a table its own labels rather than the ids' traits."""
        return self.rows_per_id < _ROWS_TO_KEEP and self.cases_per_id < _CASES_TO_KEEP


def choose_tables(fields: Sequence[Field], usage: dict[str, Usage], config: Config) -> list[Field]:
    """Returns the fields with their tables decided. `usage` has an entry for each large field."""
    embedding = config.model.embedding
    restart = config.train.restart_tables
    buckets_per_id = 1 if embedding.vocabulary else _BUCKETS_FOR_AN_ID
    tables = {}
    for field in fields:
        if field.is_large:
            buckets = embedding.buckets or _round_up_to_power_of_two(field.size * buckets_per_id)
            restarts = usage[field.name].is_sparse if restart is None else restart
            tables[field.name] = dataclasses.replace(
                field, buckets=buckets, columns=config.model.width, restarts=restarts
            )
    while not embedding.buckets and sum(map(count_megabytes, tables.values())) > embedding.megabytes:
        largest = max(tables.values(), key=count_megabytes)
        tables[largest.name] = _halve(largest, usage[largest.name], embedding)
    return [tables.get(field.name, field) for field in fields]


def choose_rate_and_l2(field: Field, config: TrainConfig) -> tuple[float, float]:
    """A kept table meets its own labels again, so it needs a stronger L2, and a higher rate to work against that."""
    rate, l2 = _RESTARTED_RATE_AND_L2 if field.restarts else _KEPT_RATE_AND_L2
    if config.table_learning_rate is not None:
        rate = config.table_learning_rate
    if config.table_l2 is not None:
        l2 = config.table_l2
    return rate, l2


def count_megabytes(field: Field) -> float:
    return field.buckets * field.columns * 4 / 2**20


def _halve(field: Field, usage: Usage, embedding: EmbeddingConfig) -> Field:
    """Returns the field with a table of half the size.

    Columns go first, since fewer rows mean more collisions. But an id that is used n times keeps n columns.
    """
    columns = field.columns // 2
    divides = embedding.combiner != "concat" or columns % embedding.hashes == 0
    if divides and columns >= max(usage.uses_per_id, _FEWEST_COLUMNS):
        return dataclasses.replace(field, columns=columns)
    return dataclasses.replace(field, buckets=field.buckets // 2)


def _round_up_to_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()

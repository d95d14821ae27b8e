"""A campaign's table, read once into blocks, with its dates as days before each row's as-of time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int64

from hetero_mmoe.campaign.as_of import DAY
from hetero_mmoe.campaign.features import Cells, Kind
from hetero_mmoe.campaign.pipeline import Campaign
from hetero_mmoe.campaign.rows import Rows
from hetero_mmoe.selection.blocks import Block
from hetero_mmoe.selection.cells import as_category
from hetero_mmoe.selection.inputs import open_files, positions
from hetero_mmoe.selection.mrmr import load
from hetero_mmoe.selection.survey import extent_of
from hetero_mmoe.tables.cells import folded_categories
from hetero_mmoe.tables.reader import Reader

Chosen = Bool[np.ndarray, " all_rows"]


class Table:
    """Columns go by their place in `training.names`.

    Attributes:
        training: The rows to select on.
        as_of: Each row's, in days since 1970.
    """

    def __init__(self, campaign: Campaign, rows: Rows, spark: Any) -> None:
        self._source, settings = campaign.source, campaign.selection
        opened = open_files(self._source, np.split(rows.labels, rows.file_ends[:-1]), spark)
        keys = {campaign.id, campaign.split.time, campaign.split.group, rows.as_of_column, *campaign.other_labels}
        present = Reader(self._source).present(sorted(map(str, keys - {None})))
        left_out = [*settings.exclude, *(opened.names[at] for at in positions(opened.names, present, "A target"))]
        whole = load(opened, dataclasses.replace(settings, exclude=left_out))
        self._blocks, self._starts = whole.blocks, np.array([0, *rows.file_ends])
        self.reading, self.as_of = whole.extent.reading, rows.as_of
        self.dates = sorted(self.reading.times - self.reading.categories)
        blocks = self._blocks.map(functools.partial(_rows, self._starts, rows.fitted, self.dates, self.as_of))
        self.training = whole._replace(blocks=blocks, extent=extent_of(blocks))

    def kind(self, column: int) -> Kind:
        return "categories" if column in self.reading.categories else "dates" if column in self.dates else "numbers"

    def values(self, columns: Sequence[int], chosen: Chosen) -> Cells:
        """Brings these cells to this machine."""
        found, places = np.empty((len(columns), chosen.sum())), chosen.cumsum() - 1
        for rows, cells in self._blocks.reduce(functools.partial(_cells, self._starts, chosen, list(columns))):
            found[:, places[rows]] = cells
        dates = np.isin(columns, self.dates)
        found[dates] = self.as_of[chosen][None] - found[dates] / DAY
        return found

    def spellings(self, names: Sequence[str]) -> dict[str, dict[float, str]]:
        """Returns the commonest spelling of each category of these columns."""
        found = {name: dict[float, str]() for name in names}
        for chunk in Reader(self._source).read(names) if names else ():
            for name, known in found.items():
                tally = chunk.ids(name).drop_null().value_counts()
                texts = tally.field("values").take(np.argsort(tally.field("counts").to_numpy()))
                own = zip(as_category(folded_categories(texts)).tolist(), texts.to_pylist(), strict=True)
                found[name] = dict(own) | known
        return found


def _numbers(starts: Int64[np.ndarray, " files"], block: Block) -> Int64[np.ndarray, " rows"]:
    file, row = np.divmod(block.ids.astype(np.int64), 1 << 40)
    return starts[file] + row


def _rows(
    starts: Int64[np.ndarray, " files"],
    chosen: Chosen,
    dates: list[int],
    as_of: Float[np.ndarray, " all_rows"],
    block: Block,
) -> Block:
    block = block.rows(chosen[_numbers(starts, block)])
    block.values[dates] = as_of[_numbers(starts, block)][None] - block.values[dates] / DAY
    return block


def _cells(
    starts: Int64[np.ndarray, " files"], chosen: Chosen, columns: list[int], block: Block
) -> list[tuple[Int64[np.ndarray, " rows"], Cells]]:
    rows = _numbers(starts, block)
    return [(rows[chosen[rows]], block.values[np.ix_(columns, chosen[rows])])]

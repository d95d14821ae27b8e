"""A campaign's table, read once into blocks, with its dates as days before each row's as-of time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int64, UInt64

from hetero_mmoe.campaign.as_of import DAY, are_no_times, names_a_snapshot, refuse_column
from hetero_mmoe.campaign.features import ColumnValues, Kind
from hetero_mmoe.campaign.pipeline import Campaign
from hetero_mmoe.campaign.records import Records
from hetero_mmoe.hashing import hash_rows
from hetero_mmoe.selection.blocks import ROW_BITS, Block, Counts
from hetero_mmoe.selection.cells import as_category
from hetero_mmoe.selection.inputs import open_files, positions
from hetero_mmoe.selection.mrmr import Loaded, load
from hetero_mmoe.selection.survey import extent_of
from hetero_mmoe.tables.cells import folded_categories
from hetero_mmoe.tables.reader import Reader

Chosen = Bool[np.ndarray, " all_rows"]
Texts = dict[str, dict[float, str]]  # by column and by category


class Table:
    """Columns go by their place in `names`. Only labelled rows can be chosen.

    Attributes:
        as_of: Each row's, in days since 1970.
        known_before: The columns that were made from earlier events. They are quantities, and cannot leak.
        training: The rows to select on, once `choose_training` has been called.
    """

    training: Loaded

    def __init__(self, campaign: Campaign, records: Records, spark: Any) -> None:
        self._source = campaign.source
        opened = open_files(self._source, np.split(records.labels, records.file_ends[:-1]), spark)
        keys = {campaign.id, campaign.split.time, campaign.split.group, *campaign.other_labels}
        keys |= {records.as_of_column, records.weight_column}
        present = Reader(self._source).present(sorted(map(str, keys - {None})))
        left_out = [opened.names[at] for at in positions(opened.names, present, "A target")]
        settings = dataclasses.replace(campaign.selection, exclude=[*campaign.selection.exclude, *left_out])
        self._whole = load(opened, settings)
        self._blocks = self._whole.blocks
        self._starts = np.array([0, *records.file_ends])
        self.names = self._whole.names
        self.kept = self._whole.kept
        self.reading = self._whole.extent.reading
        self.dates = sorted(self.reading.times - self.reading.categories)
        self.date_formats = {self.names[i]: x for i, x in self._whole.date_formats.items()}
        orders = self.reading.date_orders | records.date_orders
        self.date_order = next(iter(orders)) if len(orders) == 1 else None
        self.wordings = campaign.wordings
        self.known_before = {i for i, name in enumerate(self.names) if name in campaign.known_before}
        self.as_of = records.as_of
        self.as_of_column = records.as_of_column
        if self.dates:
            self._check_as_of(campaign, records)

    def _check_as_of(self, campaign: Campaign, records: Records) -> None:
        """Refuses an as-of column of numbers, since the dates would then count back from the wrong days."""
        if self.as_of_column and are_no_times(records.as_of[records.is_labelled]):
            raise refuse_column(self.as_of_column, campaign.table)
        if not (self.as_of_column or campaign.as_of):
            extent = self._whole.extent
            for column in self._whole.date_formats:
                if names_a_snapshot(self.names[column]) and extent.low[column] < extent.high[column]:
                    raise refuse_column(self.names[column], campaign.table)

    def choose_training(self, chosen: Chosen, person_columns: Sequence[str]) -> None:
        left_out = {i: "It names a person." for i, name in enumerate(self.names) if name in person_columns}
        left_out |= self._whole.left_out
        self.training = self.take(chosen)._replace(left_out=left_out)

    def take(self, chosen: Chosen) -> Loaded:
        """Returns some rows as a table to select on."""
        blocks = self._blocks.map(functools.partial(_rows, self._starts, chosen, self.dates, self.as_of))
        return self._whole._replace(blocks=blocks, extent=extent_of(blocks))

    def row_numbers(self, block: Block) -> Int64[np.ndarray, " rows"]:
        return _numbers(self._starts, block)

    def row_hashes(self, columns: Sequence[int]) -> UInt64[np.ndarray, " all_rows"]:
        hashes = np.zeros(self._starts[-1], np.uint64)
        for rows, found in self._blocks.reduce(functools.partial(_hashes, self._starts, list(columns))):
            hashes[rows] = found
        return hashes

    def kind(self, column: int) -> Kind:
        return "categories" if column in self.reading.categories else "dates" if column in self.dates else "numbers"

    def cells(self, columns: Sequence[int], chosen: Chosen) -> ColumnValues:
        """Brings these cells to this machine. Dates are in seconds since 1970."""
        found = np.empty((len(columns), chosen.sum()))
        places = chosen.cumsum() - 1
        for rows, cells in self._blocks.reduce(functools.partial(_cells, self._starts, chosen, list(columns))):
            if len(rows):  # a block's rows are consecutive
                found[:, places[rows[0]] : places[rows[-1]] + 1] = cells
        return found

    def values(self, columns: Sequence[int], chosen: Chosen) -> ColumnValues:
        """Returns the cells as a model takes them."""
        found = self.cells(columns, chosen)
        dates = np.isin(columns, self.dates)
        found[dates] = self.as_of[chosen][None] - found[dates] / DAY
        return found

    def spellings(self, names: Sequence[str]) -> Texts:
        """Returns the commonest spelling of each category of these columns. It reads until it has met them all."""
        found = {name: dict[float, str]() for name in names}
        if not names:
            return found
        categories = self._blocks.by_column([self.names.index(name) for name in names], _list_values)
        for chunk in Reader(self._source).read(names):
            for name, known in found.items():
                tally = chunk.ids(name).drop_null().value_counts()
                texts = tally.field("values").take(np.argsort(tally.field("counts").to_numpy()))
                own = zip(as_category(folded_categories(texts)).tolist(), texts.to_pylist(), strict=True)
                found[name] = dict(own) | known
            if all(found[name].keys() >= categories[self.names.index(name)] for name in names):
                break
        return found


def _list_values(_: int, found: Counts) -> set[float]:
    return set(found[0].tolist())


def _numbers(starts: Int64[np.ndarray, " files"], block: Block) -> Int64[np.ndarray, " rows"]:
    file, row = np.divmod(block.ids.astype(np.int64), 1 << ROW_BITS)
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


def _hashes(
    starts: Int64[np.ndarray, " files"], columns: list[int], block: Block
) -> list[tuple[Int64[np.ndarray, " rows"], UInt64[np.ndarray, " rows"]]]:
    return [(_numbers(starts, block), hash_rows(block.values[column] for column in columns))]


def _cells(
    starts: Int64[np.ndarray, " files"], chosen: Chosen, columns: list[int], block: Block
) -> list[tuple[Int64[np.ndarray, " rows"], ColumnValues]]:
    rows = _numbers(starts, block)
    places = np.flatnonzero(chosen[rows])
    cells = np.empty((len(columns), len(places)), block.values.dtype)
    for column, taken in zip(columns, cells, strict=True):  # several times as fast as indexing both axes at once
        block.values[column].take(places, out=taken, mode="clip")
    return [(rows[places], cells)]

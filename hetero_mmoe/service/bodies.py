"""The JSON that the routes take and give, and the limits of a request."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json

from hetero_mmoe.serving.recommender.retrieval import RETRIEVED
from hetero_mmoe.tables.frames import are_rows

MOST_BYTES = 4 << 20
MOST_ROWS = 10_000
MOST_COLUMNS = 1024
_MOST_EXPANDED_BYTES = 64 << 20  # of the context once every candidate has a copy, and of the columns' dotted names
JsonRows = Annotated[list[dict[str, Any]], Field(max_length=MOST_ROWS)]
User = str | int | float
UnknownIds = Annotated[dict[str, int], Field(description="By column, how many of its ids training never met.")]
ItemList = list[Any] | None  # only the body's size limits it, since a million items may have many that are allowed
_Nested = list[Any] | dict[str, Any]
_NESTED_TYPES = frozenset({list, dict})
_CANDIDATES = "Rows like the impressions. Side tables fill in what they lack."
_OWN = "With `events` or `impressions`, the history is these alone, and none is stored."


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="after")
    def _short_names(self) -> Self:
        for name, value in self:
            if isinstance(value, list | dict) and _name_lengths(value) > _MOST_EXPANDED_BYTES:
                raise ValueError(f"the columns' names in `{name}` are over {_MOST_EXPANDED_BYTES >> 20} MB, the limit")
        return self


class WithHistory(Body):
    events: JsonRows | None = Field(None, description=f"Rows like those of `history.events`. {_OWN}")
    impressions: JsonRows | None = Field(None, description="Earlier impressions, with their labels.")

    @property
    def brings_history(self) -> bool:
        return self.events is not None or self.impressions is not None


class Events(WithHistory):
    events: JsonRows | None = Field(None, description="Rows like `history.events`, of any users, in any order.")


class WithItemFilter(Body):
    among: ItemList = Field(None, description="The items that are allowed: ids, or rows with the item's column.")
    exclude: ItemList = Field(None, description="The items to leave out.")


class WithContext(WithHistory):
    context: dict[str, Any] = Field({}, description="The cells that all candidates share: the user and the time.")

    def _check_candidates(self, name: str, rows: list[Any], count: int) -> None:
        """Refuses `count` candidates that have the columns of `rows`, if they would take too much memory."""
        parts: dict[str, Any] = {name: rows, "context": self.context}
        for part, cells in parts.items():
            if len(set(_columns(cells))) > MOST_COLUMNS:
                raise ValueError(f"`{part}` has over {MOST_COLUMNS:,} columns, which is the limit")
        if len(to_json(self.context)) * count > _MOST_EXPANDED_BYTES:
            raise ValueError(f"`context` times the candidates is over {_MOST_EXPANDED_BYTES >> 20} MB, the limit")


class Score(WithContext):
    candidates: JsonRows = Field(description=_CANDIDATES)

    @model_validator(mode="after")
    def _small_candidates(self) -> Self:
        self._check_candidates("candidates", self.candidates, len(self.candidates))
        return self


class Rank(WithItemFilter, WithContext):
    candidates: JsonRows | None = Field(None, description=f"{_CANDIDATES} Left out, a `next_item` task retrieves them.")
    retrieve: int | None = Field(None, ge=1, le=MOST_ROWS, description=f"How many to retrieve. Default: {RETRIEVED}.")
    by: str | None = Field(None, description="The task whose score is the value.")
    bid: str | None = Field(None, description="A column of bids, by which the value is multiplied.")

    @model_validator(mode="after")
    def _small_candidates(self) -> Self:
        if self.candidates is not None:
            self._check_candidates("candidates", self.candidates, len(self.candidates))
        else:
            rows = self.among if self.among and are_rows(self.among) else []
            if len(rows) > MOST_ROWS:
                raise ValueError(f"`among` has over {MOST_ROWS:,} rows, which is the limit. It may have more ids")
            self._check_candidates("among", rows, self.retrieve or RETRIEVED)
        return self


class Recommend(WithItemFilter, WithHistory):
    user: User | None = Field(None, description="Left out, the items are those for a new user.")
    k: int = Field(10, ge=1, le=MOST_ROWS)


class Similar(WithItemFilter):
    item: str | int | float
    k: int = Field(10, ge=1, le=MOST_ROWS)


class Forget(Body):
    users: list[User] = Field(min_length=1, max_length=MOST_ROWS)


class Reload(Body):
    force: bool = Field(False, description="Takes a --table that has lost many rows, keys or cells.")


class Answer(BaseModel):
    model: str = Field(description="The identity of the model that answered.")
    history: int | None = Field(description="How many of the user's stored events it saw.")
    unknown_ids: UnknownIds
    rows: list[dict[str, Any]]


class Added(BaseModel):
    added: int
    repeated: int = Field(description="The rows that had been posted before.")
    unknown_ids: UnknownIds


class Forgotten(BaseModel):
    forgotten: int = Field(description="The users who had a history.")
    not_found: int = Field(description="Those who had none. Their events so far will not count in any later log.")
    notices: list[str]


class Reloaded(BaseModel):
    model: str
    notices: list[str]


class Refusal(BaseModel):
    error: str
    row: int | None = Field(None, description="That of a bad cell, from 1.")
    column: str | None = None


def _columns(value: _Nested, path: str = "") -> Iterator[str]:
    """Yields the dotted name of every column, once or more. A record in a cell has a column for each of its keys."""
    records = _list_records(value)
    yield from (path + key for key in set().union(*records))
    for key, cell in _list_nested_cells(records):
        yield from _columns(cell, f"{path}{key}.")


def _name_lengths(value: _Nested, prefix_length: int = 0) -> int:
    """Returns the total length of all cells' dotted names, without building them."""
    records = _list_records(value)
    total = prefix_length * sum(map(len, records)) + sum(map(len, itertools.chain.from_iterable(records)))
    for key, cell in _list_nested_cells(records):
        total += _name_lengths(cell, prefix_length + len(key) + 1)
    return total


def _list_records(value: _Nested) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else [value]


def _list_nested_cells(records: list[dict[str, Any]]) -> list[tuple[str, _Nested]]:
    cells = itertools.chain.from_iterable(map(dict.values, records))
    if _NESTED_TYPES.isdisjoint(map(type, cells)):  # which spares flat rows the slower loop
        return []
    return [(key, cell) for record in records for key, cell in record.items() if type(cell) in _NESTED_TYPES]

"""The JSON that the routes take and give, and the limits of a request."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json

MOST_BYTES, MOST_ROWS, MOST_COLUMNS = 4 << 20, 10_000, 1024
_MOST_REPEATED_BYTES = 64 << 20  # of the context, once every candidate has a copy
Rows = Annotated[list[dict[str, Any]], Field(max_length=MOST_ROWS)]
_OWN = "With `events` or `impressions`, the history is these alone, and none is stored."


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    events: Rows | None = Field(None, description=f"Rows like those of `history.events`. {_OWN}")
    impressions: Rows | None = Field(None, description="Earlier impressions, with their labels.")

    @model_validator(mode="after")
    def _few_columns(self) -> Self:
        for name, value in self:
            if isinstance(value, list | dict) and len(set(_columns(value))) > MOST_COLUMNS:
                raise ValueError(f"`{name}` has over {MOST_COLUMNS:,} columns, which is the limit")
        return self


class Events(Body):
    events: Rows | None = Field(None, description="Rows like those of `history.events`, of any users, in any order.")


class Score(Body):
    candidates: Rows = Field(description="Rows like the impressions. Side tables fill in the columns that they lack.")
    context: dict[str, Any] = Field({}, description="The cells that all candidates share: the user and the time.")

    @model_validator(mode="after")
    def _small_context(self) -> Self:
        if len(to_json(self.context)) * len(self.candidates) > _MOST_REPEATED_BYTES:
            raise ValueError(f"`context` times the candidates is over {_MOST_REPEATED_BYTES >> 20} MB, the limit")
        return self


class Rank(Score):
    by: str | None = Field(None, description="The task whose score is the value.")
    bid: str | None = Field(None, description="A column of bids, by which the value is multiplied.")


class Recommend(Body):
    user: str | int | None = Field(None, description="Left out, the items are those for a new user.")
    k: int = Field(10, ge=1, le=MOST_ROWS)


class Answer(BaseModel):
    model: str = Field(description="The identity of the model that answered.")
    history: int | None = Field(description="How many of the user's stored events it saw.")
    rows: list[dict[str, Any]]


class Added(BaseModel):
    added: int
    repeated: int = Field(description="The rows that had been posted before.")


class Refusal(BaseModel):
    error: str
    row: int | None = Field(None, description="That of a bad cell, from 1.")
    column: str | None = None


def _columns(value: list[Any] | dict[str, Any], path: str = "") -> Iterator[str]:
    """Yields the dotted name of every cell. A record inside a cell has a column for each of its keys."""
    for record in value if isinstance(value, list) else [value]:
        for key, cell in record.items() if isinstance(record, dict) else ():
            yield path + key
            if isinstance(cell, list | dict):
                yield from _columns(cell, f"{path}{key}.")

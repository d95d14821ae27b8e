"""JSON Lines, parsed by DuckDB. Values come out as text, so that no id is rounded and no type is guessed."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from hetero_mmoe import limits
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import nested, text

_MOST_FIELDS = 1000  # an object with more keys is a map, and stays whole


class JsonLinesFile:
    """One object on each line. A key that an object lacks is a missing cell."""

    storage = "json"

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._encoding, self._shape = path, encoding, dict[str, Any]()
        for rows in self._select("DISTINCT json_structure(line)", checked=True):
            for structure in sorted(rows.to_pylist(), key=len, reverse=True):
                self._shape |= {key: _merged(self._shape.get(key), x) for key, x in json.loads(structure).items()}
        self._shape = {key: _all_text(shape) for key, shape in self._shape.items()}
        self._fields = [(key, *rest) for key, shape in self._shape.items() for rest in nested.fields(_type(shape))]
        self.columns = [".".join(field) for field in self._fields]

    def batches(self, positions: Sequence[int], blank_rows: bool) -> Iterator[list[pa.Array]]:
        fields = [self._fields[at] for at in positions]
        shape = json.dumps({field[0]: self._shape[field[0]] for field in fields})
        for rows in self._select("json_transform(line, ?)", shape):
            yield [nested.field(rows, field) for field in fields]

    def _select(self, expression: str, *values: str, checked: bool = False) -> Iterator[pa.Array]:
        before = 0
        with duckdb.connect(config={"threads": 1}) as database:
            for block in text.lines(self._path, self._encoding, limits.ROW_BYTES):
                if "NaN" in block:  # as Python writes a gap
                    block = re.sub(r'("(?:[^"\\\n]|\\.)*")|NaN', lambda found: found[1] or "null", block)
                block = block.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
                lines = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([block]), "\n").values)
                database.register("block", pa.table({"line": lines.filter(pc.not_equal(lines, ""))}))
                query = "SELECT line FROM block WHERE NOT (starts_with(line, '{') AND json_valid(line)) LIMIT 1"
                if checked and (bad := [line for (line,) in database.sql(query).fetchall()]):
                    where = f"{self._path}, line {before + pc.index(lines, bad[0]).as_py() + 1}"
                    raise InputError(f"{where}: {bad[0][:60]!r} is not a JSON object. Write one object on each line.")
                yield (
                    database.sql(f"SELECT {expression} FROM block", params=values).to_arrow_table()[0].combine_chunks()
                )
                before += len(lines)


def _merged(known: Any, shape: Any) -> Any:
    """Returns a shape that fits both. DuckDB's is a dict for an object, a list for an array, else a type's name."""
    if known in (None, "NULL") or shape in (None, "NULL"):
        return shape if known in (None, "NULL") else known
    if isinstance(known, dict) and isinstance(shape, dict) and len(known) <= _MOST_FIELDS:
        return known | {key: _merged(known.get(key), own) for key, own in shape.items()}
    return [_merged(known[0], shape[0])] if isinstance(known, list) and isinstance(shape, list) else "VARCHAR"


def _all_text(shape: Any) -> Any:
    if isinstance(shape, dict) and 0 < len(set(map(str.casefold, filter(None, shape)))) == len(shape):
        return {key: _all_text(own) for key, own in shape.items()}
    return [_all_text(shape[0])] if isinstance(shape, list) else "VARCHAR"


def _type(shape: Any) -> pa.DataType:
    if isinstance(shape, dict):
        return pa.struct({key: _type(own) for key, own in shape.items()})
    return pa.list_(_type(shape[0])) if isinstance(shape, list) else pa.string()

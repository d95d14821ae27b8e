"""What a run decided from its training rows, for decisions.json and for people."""

from collections.abc import Iterator
from typing import Any

from hetero_mmoe.config import Config
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.id_tables import megabytes, rate_and_l2


def decisions(fitted: Fitted, config: Config) -> dict[str, dict[str, Any]]:
    tables = {}
    for field in (field for field in fitted.fields if field.is_large):
        rate, l2 = rate_and_l2(field, config.train)
        shape = {"buckets": field.buckets, "columns": field.columns, "megabytes": megabytes(field)}
        tables[field.name] = {
            "ids": field.size - 1,
            **shape,
            "restarts": field.restarts,
            "learning_rate": rate,
            "l2": l2,
        }
    exact_values = {field.name: len(field.levels) for field in fitted.fields if field.levels}
    return {"tables": tables, "exact_values": exact_values, "counted_values": fitted.capacities}


def in_words(decided: dict[str, dict[str, Any]]) -> Iterator[str]:
    if "settings" in decided:
        yield f"Settings: {', '.join(f'{key}={value}' for key, value in decided['settings'].items())}."
    for name, table in decided["tables"].items():
        schedule = "restarted with each epoch" if table["restarts"] else "kept across epochs"
        yield (
            f"Table of {name}: {table['ids']:,} ids in {table['buckets']:,} x {table['columns']} "
            f"({table['megabytes']:,.1f} MB), {schedule}, at rate {table['learning_rate']:g} and L2 {table['l2']:g}."
        )
    titles = {"exact_values": "Exact values with a vector of their own", "counted_values": "Values that a state counts"}
    for key, title in titles.items():
        if decided[key]:
            yield f"{title}: {', '.join(f'{name} {count:,}' for name, count in decided[key].items())}."

"""What a run decided from its training rows, for decisions.json and for the terminal."""

from collections.abc import Iterator
from typing import Any

from hetero_mmoe.config import Config
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.id_tables import choose_rate_and_l2, count_megabytes

_TITLES = {"exact_values": "Exact values with a vector of their own", "counted_values": "Values that a state counts"}


def list_decisions(fitted: Fitted, config: Config) -> dict[str, dict[str, Any]]:
    tables = {}
    for field in fitted.fields:
        if field.is_large:
            learning_rate, l2 = choose_rate_and_l2(field, config.train)
            tables[field.name] = {
                "ids": field.size - 1,
                "buckets": field.buckets,
                "columns": field.columns,
                "megabytes": count_megabytes(field),
                "restarts": field.restarts,
                "learning_rate": learning_rate,
                "l2": l2,
            }
    exact_values = {field.name: len(field.levels) for field in fitted.fields if field.levels}
    return {"tables": tables, "exact_values": exact_values, "counted_values": fitted.capacities}


def describe_decisions(decisions: dict[str, dict[str, Any]]) -> Iterator[str]:
    if "settings" in decisions:
        settings = ", ".join(f"{key}={value}" for key, value in decisions["settings"].items())
        yield f"Settings: {settings}."
    for name, table in decisions["tables"].items():
        schedule = "restarted with each epoch" if table["restarts"] else "kept across epochs"
        yield (
            f"Table of {name}: {table['ids']:,} ids in {table['buckets']:,} x {table['columns']} "
            f"({table['megabytes']:,.1f} MB), {schedule}, at rate {table['learning_rate']:g} and L2 {table['l2']:g}."
        )
    for key, title in _TITLES.items():
        if decisions[key]:
            counts = ", ".join(f"{name} {count:,}" for name, count in decisions[key].items())
            yield f"{title}: {counts}."

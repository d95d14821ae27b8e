"""The raw rows behind the fixtures, and requests made of them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

DELAY = 120
NO_PAST = {"events": [], "impressions": []}


class Shop(NamedTuple):
    folder: Path
    ads: list[dict]
    events: list[dict]

    def request(self, row):
        """The impressions that share this one's user and time: their numbers, their own cells, and the context."""
        context = {name: self.ads[row][name] for name in ("user", "time")}
        rows = [i for i, ad in enumerate(self.ads) if context.items() <= ad.items()]
        return rows, [{name: self.ads[i][name] for name in ("item", "price")} for i in rows], context

    def past(self, user):
        tables = {"events": self.events, "impressions": self.ads}
        return {name: [row for row in rows if row["user"] == user] for name, rows in tables.items()}


def numbers(table):
    return np.column_stack([table[name].to_numpy() for name in ("p_click", "p_order")])

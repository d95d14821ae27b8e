"""Complete Journey's purchases, turned into the tables of descriptions/complete_journey.yaml."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hetero_mmoe.errors import InputError

_FIRST_WEEK, _PAIRS = 27, 60_000
_COLUMNS = ["household_id", "transaction_timestamp", "product_id"]


def convert(source: Path, folder: Path) -> None:
    """Writes the purchases of the households with even ids, the products, and candidates to rank.

    The log has no impressions. So each of a sample of the second half-year's purchases is paired with
    a product drawn from all purchases of that half, at the same household and time.
    """
    try:
        purchases = pq.read_table(source / "transactions.parquet", columns=[*_COLUMNS, "week"])
        shutil.copyfile(source / "products.parquet", folder / "products.parquet")
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise InputError(f"{source} does not hold Complete Journey's two Parquet files ({error}).") from None
    purchases = purchases.filter(purchases["household_id"].to_numpy() % 2 == 0)
    late = purchases.filter(pc.field("week") >= _FIRST_WEEK).select(_COLUMNS)
    random, pairs = np.random.default_rng(0), min(_PAIRS, len(late))
    bought = late.take(random.choice(len(late), pairs, replace=False))
    drawn = bought.set_column(2, "product_id", late["product_id"].take(random.integers(len(late), size=pairs)))
    candidates = pa.concat_tables([bought, drawn]).append_column("bought", [np.repeat([1, 0], pairs)])
    pq.write_table(purchases.select(_COLUMNS), folder / "purchases.parquet")
    pq.write_table(candidates, folder / "candidates.parquet")

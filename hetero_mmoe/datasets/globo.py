"""Globo.com's news clicks as their authors publish them, turned into the table of descriptions/globo.yaml."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from hetero_mmoe.errors import InputError

HOURS = 385  # there is a file for each, with the sessions that began in it
_USER_STRIDE = 8
# 18 October 2017, 00:00 UTC. A few clicks are stamped days or weeks later, when the log has no other traffic.
_END_MS = 1_508_284_800_000
_COLUMNS = dict.fromkeys(("user_id", "click_article_id", "click_timestamp"), pa.int64())


def convert(source: Path, folder: Path) -> None:
    """Writes the clicks of every eighth user, in the files' order."""
    clicks = pa.concat_tables(_read_hour(source / f"clicks_hour_{hour:03}.csv") for hour in range(HOURS))
    clicks = clicks.filter(clicks["user_id"].to_numpy() % _USER_STRIDE == 0)
    clicks = clicks.filter(pc.field("click_timestamp") < _END_MS)
    pq.write_table(clicks, folder / "clicks.parquet")


def _read_hour(path: Path) -> pa.Table:
    if not path.is_file():
        raise InputError(f"{path} is missing. Globo's log has a file for each of {HOURS} hours.")
    # With no `null_values`, an empty cell is an error, and not a row that the filters would drop in silence.
    options = pyarrow.csv.ConvertOptions(column_types=_COLUMNS, include_columns=list(_COLUMNS), null_values=[])
    try:
        return pyarrow.csv.read_csv(path, convert_options=options)
    except (pa.ArrowInvalid, pa.ArrowKeyError) as error:
        raise InputError(f"{path} is not as Globo publishes it, with {', '.join(_COLUMNS)} ({error}).") from None

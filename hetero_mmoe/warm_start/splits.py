"""How a log that continues another is split. It may reach back over the earlier one, or be a single day."""

from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare.splits import SplitRule
from hetero_mmoe.data.prepare.staging import Staging
from hetero_mmoe.data.store import SPLITS, Store
from hetero_mmoe.tables.times import DAY

_GOLDEN_RATIO = 0.618034


def find_start_of_shares(earlier: Store, database: Staging) -> int | None:
    """Returns the time after which the shares of `split` apply, or None if they apply to all rows.

    That is the end of the earlier log. A log with no later row is cut where it was cut last time.
    """
    clock = earlier.description.clock
    earlier_end = clock.last if clock else None
    for time in (earlier_end, earlier.manifest.get("shares_after")):
        if time is not None and database.row(f"SELECT 1 FROM impressions WHERE time > {time} LIMIT 1"):
            return time
    return None


def split_within_instants(
    description: Description, database: Staging, rule: SplitRule, shares_after: int | None
) -> SplitRule:
    """Returns `rule`, unless no cut in time can give all three splits, as on a day that has only dates.

    Then the users of an instant are taken in a random order. So a user's rows of that instant stay in one split, and
    no training row is later than a validation or test row.
    """
    valid = description.split.valid
    test = description.split.test
    if rule.training_end is None or not (isinstance(valid, float) and isinstance(test, float)):
        return rule
    is_later = "true" if shares_after is None else f"time > {shares_after}"
    rows, filled_splits = database.row(
        f"SELECT count(*), count(DISTINCT {rule.expression}) FROM impressions WHERE {is_later}"
    )
    if filled_splits == len(SPLITS):
        return rule
    # The golden ratio moves each user's place from day to day, so that other users are held out.
    place = f'CASE WHEN "user" = 0 THEN lot ELSE ("user" / 2 ** 64 + abs(time) / {DAY} * {_GOLDEN_RATIO}) % 1 END'
    rows_at_that_time = "count(*) OVER (PARTITION BY time)"
    rows_from_then_on = "count(*) OVER (ORDER BY time DESC)"
    share_after = f"({rows_from_then_on} - ({place}) * {rows_at_that_time}) / {rows}"
    return SplitRule(f"CASE WHEN {share_after} <= {test} THEN 2 WHEN {share_after} <= {valid + test} THEN 1 ELSE 0 END")

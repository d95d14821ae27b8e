"""What `Server.rank` needs when it has no candidates, and the next-item model retrieves them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.top_items import check_k
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.serving.recommender.item_sets import RawItems, read_item_filter, read_item_set
from hetero_mmoe.serving.recommender.served import ServedRecommender
from hetero_mmoe.serving.state import UserState
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import Reader, Source

RETRIEVED = 100  # items, unless the request says how many


def read_user_and_time(featuriser: Featuriser, context: Mapping[str, Any] | None) -> tuple[int, int]:
    """Returns the user's fingerprint and the time, as the candidates will have them."""
    description = featuriser.description
    user = str(description.user)
    time = str(description.time)
    table = ObjectTable([context or {}], "context")
    reader = Reader(Source(table.name, notation=description.impressions.notation, table=table))
    if len(reader.present([user, time])) < 2:
        raise InputError(f"With no `candidates`, they are retrieved for a user. Give `context` {user!r} and {time!r}.")
    (chunk,) = reader.read([user, time])
    fingerprints = featuriser.fingerprint_users(chunk.ids(user, is_user=True))
    return int(fingerprints[0]), int(chunk.times(time).earliest[0])


def retrieve_candidates(
    featuriser: Featuriser,
    recommender: ServedRecommender,
    state: UserState,
    visible_before: int,
    count: int | None,
    among: RawItems | None,
    exclude: RawItems | None,
    unknown_ids: Counter[str] | None,
) -> tuple[pa.Array, dict[str, pa.Array]]:
    """Returns the ids of a user's best items, and the same items as raw candidates.

    If `among` has rows, those are the candidates, so that they bring what no side table can, such as a distance.
    """
    catalogue = recommender.catalogue
    assert catalogue is not None
    count = RETRIEVED if count is None else count
    check_k(count, "retrieve")
    allowed = None if among is None else read_item_set(featuriser, catalogue, among, "among")
    item_filter = read_item_filter(featuriser, catalogue, allowed, exclude, unknown_ids)
    items = recommender.find_top_items(state, count, item_filter, visible_before).item
    names = catalogue.names.take(items)
    if allowed is not None and allowed.table is not None:
        return names, allowed.take_rows(items)
    return names, {str(featuriser.description.item): names}


def check_features(featuriser: Featuriser, candidates: dict[str, pa.Array], context: Mapping[str, Any] | None) -> None:
    """Says where a feature can come from, since the caller has no candidates to add it to."""
    description = featuriser.description
    table = ObjectTable(candidates, "among", context)
    if not table.length:
        return
    given = Reader(Source(table.name, table=table)).present(description.features)
    joined = {slot for side in featuriser.sides for slot in side}
    for name in description.features:
        if name not in given and name not in description.left_out and description.slot(name) not in joined:
            raise InputError(
                f"The retrieved items have no {name!r}, and no side table has it. Put it into `context`, where it may "
                "be null, or pass `among` as rows that have it."
            )


def name_items(ranking: pa.Table, items: pa.Array) -> pa.Table:
    """Returns the ranking of the retrieved `items` with each row's `item`. A task's column of that name is renamed."""
    ranking = ranking.rename_columns(["expected_item" if name == "item" else name for name in ranking.column_names])
    return ranking.add_column(1, "item", items.take(ranking["row"].to_numpy()))

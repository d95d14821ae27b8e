"""Which of a campaign's rows are the same person, and which are copies, whether or not the pipeline has an `id`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from hetero_mmoe.campaign import snapshots
from hetero_mmoe.campaign.pipeline import Campaign
from hetero_mmoe.campaign.records import Records
from hetero_mmoe.campaign.table import Chosen, Table
from hetero_mmoe.clusters import NO_KEY, Keys, drop_common_keys, find_copies, join_clusters
from hetero_mmoe.hashing import hash_rows

_SAMPLED_CELLS, _FEWEST_SAMPLED_ROWS = 1 << 22, 20_000
_LEAST_KAPPA = 0.4


class Identities(NamedTuple):
    people: Keys  # `NO_KEY` for a row that is its person's only one
    copies: Keys
    twins: Keys  # shared by the rows of one person or set of copies that are equal in features, label and times
    person_columns: list[str]  # that stand in for the `id`, and are therefore no features
    notices: list[str]


def find_identities(campaign: Campaign, records: Records, table: Table) -> Identities:
    labels = records.labels == 1
    people, person_columns, notices = _find_named_people(campaign, records)
    columns = _find_compared_columns(table, records.is_labelled)
    hashes = table.row_hashes(columns)
    copies = _find_copied_rows(records, table, people, columns, hashes)
    if not people.any():
        people, notices = _find_unnamed_people(records, table, copies)
    clusters = _join_keys([people, copies], records.is_labelled)
    twins = _keep_repeated(hash_rows([clusters, hashes, labels, records.time, records.as_of]), clusters != NO_KEY)
    return Identities(people, copies, twins, [] if campaign.id else person_columns, notices)


def has_repeated_labels(
    keys: Keys, labels: Bool[np.ndarray, " rows"], among: Chosen, time: np.ndarray | None = None
) -> bool:
    """Returns whether a row's label foretells that of the next row with its key, as a label copied over them does."""
    rows = np.flatnonzero(among & (keys != NO_KEY))
    rows = rows[np.lexsort((rows if time is None else time[rows], keys[rows]))]
    is_followed = keys[rows[:-1]] == keys[rows[1:]]
    for in_class in (labels, ~labels):
        chance = in_class[among].mean()
        followers = in_class[rows[1:]][is_followed & in_class[rows[:-1]]]
        if len(followers) and chance <= 0.75:  # rows of a very common class agree by chance
            standard_error = np.sqrt(chance * (1 - chance) / len(followers))
            if followers.mean() - chance >= max(_LEAST_KAPPA * (1 - chance), 3 * standard_error):
                return True
    return False


def _find_named_people(campaign: Campaign, records: Records) -> tuple[Keys, list[str], list[str]]:
    """Returns the people by the `id` and by columns with names such as `customer_id`, those columns, and notices."""
    is_labelled = records.is_labelled
    keys = [_keep_repeated(records.ids, is_labelled)]
    columns = []
    notices = []
    if keys[0].any():
        notices.append(f"Some {campaign.id!r} have several rows. The split and the intervals take them as one person.")
    for name, found in records.id_like.items():
        if len(np.unique(found)) < snapshots.FEWEST_PEOPLE:
            continue
        repeated = _keep_repeated(drop_common_keys(found, records.labels == 1), is_labelled)
        if repeated.any():
            keys.append(repeated)
            columns.append(name)
            notices.append(
                f"Some {name!r} have several rows. The split and the intervals take them as one person. "
                "If that column is a feature and names nobody, list it under `keep`."
            )
    return _join_keys(keys, is_labelled), columns, notices


def _find_copied_rows(records: Records, table: Table, people: Keys, columns: list[int], hashes: Keys) -> Keys:
    """A person's equal rows count once in deciding whether equal rows are copies."""
    labels = records.labels == 1
    keys = np.full(len(labels), NO_KEY, np.uint64)
    if not columns:
        return keys
    among = records.is_labelled & _is_first(people, hashes)
    rows = np.flatnonzero(among)

    def read_cells(chosen: np.ndarray) -> list[np.ndarray]:
        return list(table.cells(columns, np.isin(np.arange(len(labels)), rows[chosen])))

    keys[rows] = find_copies(hashes[rows], labels[rows], read_cells)
    # Rows with different ids are mostly equal by chance, and those could chain all people into one cluster.
    if (people.any() or records.ids.any()) and not has_repeated_labels(keys, labels, among):
        keys[:] = NO_KEY
    return keys


def _find_compared_columns(table: Table, among: Chosen) -> list[int]:
    """Returns all columns but row numbers and ids, in which a copy may differ from its original."""
    sample = _draw_sample(among, len(table.names))
    columns = []
    for column, values in enumerate(table.cells(range(len(table.names)), sample)):
        distinct = np.unique(values)
        is_serial = table.kind(column) == "categories" or np.ptp(distinct) < 10 * among.sum()
        if not (len(distinct) == len(values) and is_serial and _are_whole(distinct)):
            columns.append(column)
    return columns


def _find_unnamed_people(records: Records, table: Table, copies: Keys) -> tuple[Keys, list[str]]:
    """Returns the people that the cells show, and a notice."""
    labels = records.labels == 1
    sample = _draw_sample(records.is_labelled, len(table.names))
    cells = table.cells(range(len(table.names)), sample)
    codes = {column: snapshots.encode(values) for column, values in enumerate(cells)}
    may_be_ids = {
        column: codes[column]
        for column, values in enumerate(cells)
        if column not in (*table.dates, *table.kept) and _are_whole(values)
    }
    times = [snapshots.encode(time[sample]) for time in (records.time, records.as_of)]
    times += [codes[column] for column in table.dates]

    panel_column = snapshots.find_panel_column(may_be_ids, list(codes.values()), times)
    if panel_column is None:
        is_original = _is_first(copies, records.time, records.as_of)[sample]  # or any column would show the copies
        originals = {column: snapshots.encode(found[is_original]) for column, found in codes.items()}
        sampled_share = sample.sum() / records.is_labelled.sum()
        columns = snapshots.find_identifying_columns(originals, labels[sample][is_original], sampled_share)
        evidence = "tend to share their label"
    else:
        columns = [panel_column]
        evidence = "are each from another period"
    if not columns:
        return np.full(len(labels), NO_KEY, np.uint64), []
    names = " and ".join(repr(table.names[column]) for column in columns)
    notice = (
        f"Rows with the same {names} {evidence}, so the split and the intervals take them as one person. "
        "If a column names the person, give it as `id`."
    )
    return _keep_repeated(drop_common_keys(table.row_hashes(columns), labels), records.is_labelled), [notice]


def _join_keys(keys: list[Keys], among: Chosen) -> Keys:
    return _keep_repeated(join_clusters(*keys).astype(np.uint64) + np.uint64(1), among)


def _keep_repeated(keys: Keys, among: Chosen) -> Keys:
    keys = np.where(among, keys, np.uint64(NO_KEY))
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return np.where(sizes[group] > 1, keys, np.uint64(NO_KEY))


def _is_first(keys: Keys, *others: np.ndarray) -> Chosen:
    """Returns the rows with no key, and the first of those that are equal in their key and in the `others`."""
    is_first = keys == NO_KEY
    is_first[np.unique(hash_rows([keys, *others]), return_index=True)[1]] = True
    return is_first


def _draw_sample(among: Chosen, columns: int) -> Chosen:
    rows = np.random.default_rng(0).permutation(np.flatnonzero(among))
    sample = np.zeros_like(among)
    sample[rows[: max(_SAMPLED_CELLS // columns, _FEWEST_SAMPLED_ROWS)]] = True
    return sample


def _are_whole(values: np.ndarray) -> bool:
    """The fingerprints of categories are whole numbers too."""
    return bool((values == np.floor(values))[np.isfinite(values)].all())

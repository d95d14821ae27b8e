"""Finds rows that are almost equal in their numbers: copies with noise, or snapshots in which every column drifts.

Among different people, a wider circle around a row holds ever more rows. Around a near copy, it holds the same few.
"""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree, distance

from hetero_mmoe.campaign.features import ColumnValues

Points = Float[np.ndarray, "rows columns"]

FEWEST_COLUMNS, MOST_COLUMNS, FEWEST_VALUES = 3, 16, 20
_PROBES, _FEWEST_PROBES, _NEIGHBOURS, _LINKS = 200, 20, 40, 12
_WIDER = 1.5
_RADII = 0.5 / _WIDER ** np.arange(7, -1, -1)  # as shares of the distance to the last of the neighbours


def place_rows(cells: ColumnValues, sample: ColumnValues) -> Points:
    """Returns each cell's quantile in the sample, so that no unit or outlier decides a distance."""
    quantiles = [np.searchsorted(np.sort(known), values) for values, known in zip(cells, sample, strict=True)]
    return np.column_stack(quantiles) / sample.shape[1]


def find_radius(points: Points, labels: Bool[np.ndarray, " rows"], sampled_share: float) -> float | None:
    """Returns the distance within which rows are near copies, if the table has such rows and they share labels."""
    if len(points) <= _NEIGHBOURS:
        return None
    gaps = {}  # by radius: the share of the wider circle's rows that the narrower one holds
    for in_class in (labels, ~labels):
        if not 0 < in_class.mean() <= 0.75:  # rows of a very common class agree by chance
            continue
        probes = np.random.default_rng(0).permutation(np.flatnonzero(in_class))[:_PROBES]
        distances, neighbours = _find_neighbours(points, probes)
        for radius in _RADII * np.median(distances.max(axis=1)):
            is_near = (distances > 0) & (distances <= radius)
            is_far = distances > _WIDER * radius
            has_copy = is_near.any(axis=1) & is_far.any(axis=1)
            if has_copy.sum() < max(_FEWEST_PROBES, 0.2 * sampled_share * len(probes)):
                continue
            gap = is_near.sum() / ((distances > 0) & ~is_far).sum()
            agrees = in_class[neighbours[has_copy]]
            gain = agrees[is_near[has_copy]].mean() - agrees[is_far[has_copy]].mean()
            if gap >= 0.8 and gain >= 0.3 * (1 - in_class.mean()):
                gaps[float(_WIDER * radius)] = gap
    return max(gaps, key=gaps.__getitem__, default=None)


def link_rows(points: Points, radius: float) -> Int[np.ndarray, " rows"]:
    """Returns one number for all rows that steps of at most `radius` connect."""
    distinct, place = np.unique(points, axis=0, return_inverse=True)
    _, neighbours = KDTree(distinct).query(distinct, _LINKS, distance_upper_bound=radius)
    starts, ranks = np.nonzero(neighbours < len(distinct))
    graph = sparse.coo_array((np.ones(len(starts), bool), (starts, neighbours[starts, ranks])), (len(distinct),) * 2)
    return csgraph.connected_components(graph, directed=False)[1][place]


def _find_neighbours(
    points: Points, probes: Int[np.ndarray, " probes"]
) -> tuple[Float[np.ndarray, "probes neighbours"], Int[np.ndarray, "probes neighbours"]]:
    """Returns the distances and numbers of each probe's nearest rows. For so few probes, a tree would not pay."""
    distances = []
    neighbours = []
    for probe in probes:
        to_all = distance.cdist(points[[probe]], points)[0]
        nearest = np.argpartition(to_all, _NEIGHBOURS)[:_NEIGHBOURS]
        distances.append(to_all[nearest])
        neighbours.append(nearest.copy())
    return np.array(distances), np.array(neighbours)

"""The trend as an offset of the logits in training, so that the network learns only what the counts do not tell."""

import numpy as np
from jaxtyping import Float32, Int64

from hetero_mmoe.data.item_counts.events import list_item_events
from hetero_mmoe.data.item_counts.periods import count_as_of
from hetero_mmoe.data.item_counts.settings import ItemCountSettings
from hetero_mmoe.data.store import Store
from hetero_mmoe.next_item.catalogue import Catalogue
from hetero_mmoe.next_item.trends import Trends

_MOST_CELLS = 2**23
_FEWEST_PERIODS = 16
_MOST_PERIODS = 1024


class TrendOffsets:
    """A step compares each target with every negative, which is too many look-ups to make exactly.

    So the training rows are cut into periods of equally many, and each gets the items' log shares at its start.
    """

    def __init__(self, store: Store, settings: ItemCountSettings, catalogue: Catalogue) -> None:
        assert store.description.history is not None
        items = catalogue.items[catalogue.events > 0]
        self._column_of_item = np.maximum((catalogue.events > 0).cumsum() - 1, 0)
        self._event_times = store.events["time"]

        periods = int(np.clip(_MOST_CELLS // len(items), _FEWEST_PERIODS, _MOST_PERIODS))
        times = store.impressions["time"][store.rows("train")]
        self._starts = np.unique(np.quantile(times, np.arange(periods) / periods, method="lower"))
        before = self._starts - store.description.history.delay
        self._log_shares = np.empty((len(items), len(before)), np.float32)
        for counts, numbers in count_as_of(settings, list_item_events(settings, store), before):
            trends = Trends(counts, items)
            for number in numbers:
                self._log_shares[:, number] = trends.compute_log_shares(before[number, None])[0]

    def compute(
        self,
        targets: Int64[np.ndarray, "*shape"],
        items: Int64[np.ndarray, "*shape"],
        negatives: Int64[np.ndarray, " S"],
    ) -> Float32[np.ndarray, "*shape S"]:
        """Returns each negative's log share less that of the target's item. `targets` are rows of the events."""
        period = (np.searchsorted(self._starts, self._event_times[targets], "right") - 1).clip(min=0)
        of_negatives = np.ascontiguousarray(self._log_shares[self._column_of_item[negatives]].T)
        offsets = of_negatives[period]
        offsets -= self._log_shares[self._column_of_item[items], period][..., None]
        return offsets

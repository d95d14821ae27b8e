"""One network as compiled functions of arrays, whether they come from Flax or from an export.

advance(weights, encoder state, event cells, times, count)  -> the encoder state after `count` more events
score(weights, state, candidate cells, time)                -> a ranker's logits, or the next-item scores that it reads
user_vector(weights, encoder state)                         -> for a next-item model, which always keeps a state
item_vectors(weights, item cells)                           -> the same

For an encoder that keeps a state, `state` is that state's arrays. For any other it is the latest events, as
(cells, times, count), and there is no `advance`. For a network that reads no events it is ().

These four are the network's *methods*. Exports store their names, which is why the model's `update_state` is called
`advance` here.

Each shape of argument is compiled apart, so `Runtime` pads events and candidates to a few sizes.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int64

from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.batches import split_time
from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.serving.cells import make_blank_candidate, pad_to, repeat_rows
from hetero_mmoe.serving.state import StateArrays

Function = Callable[..., Any]

# Stored exports have a function for each of these numbers of events, so they cannot change.
_SMALL_CHUNK = 4
_LARGE_CHUNK = 256
_LENGTH_CLASSES = tuple(4**power for power in range(3, 16))

# The largest is odd, or the rows of its arrays would lie a power of two apart, and contend for the same cache lines.
_BATCH_SIZES = (1, 8, 32, 128, 513)
# The most pairs of a candidate and an event in one call. A CPU is fastest while they fit into its cache.
_MOST_PAIRS_ON_A_CPU = 2**13
_MOST_PAIRS_ELSEWHERE = 2**20


@dataclass(frozen=True)
class Runtime:
    """Runs one network. It knows arrays alone, and nothing of raw rows, users or tasks.

    What it keeps of a user's events is a `state`: the encoder's state if the encoder has one, and otherwise the
    times of the latest `history_length` events, followed by their cells of each field.

    Attributes:
        functions: By the names that `name_functions` gives.
        weights: The first argument of every function.
        fitted: The network's fields.
        blank_event: One row of cells for each field of the events that it reads, with `ids` at their widest.
        initial_encoder_state: The encoder's state before any event, as arrays. Empty if it keeps none.
        history_length: How many events an encoder without a state reads. 0 for any other network.
        max_ids: The most ids in a cell.
        config: With `weight_paths`, what an export stores so that it can rebuild its functions. Only the runtime
            of a workdir has them.
    """

    functions: Mapping[str, Function]
    weights: Sequence[jax.Array]
    fitted: Fitted
    blank_event: Cells
    initial_encoder_state: StateArrays
    history_length: int
    max_ids: int
    config: Config | None = None
    weight_paths: tuple[str, ...] = ()

    @property
    def keeps_state(self) -> bool:
        return bool(self.initial_encoder_state)

    @property
    def initial_state(self) -> StateArrays:
        """The state of a user with no events."""
        if not self.history_length:
            return self.initial_encoder_state
        no_times = np.zeros(0, np.int64)
        no_cells = [cells[:0] for cells in self.blank_event.values()]
        return no_times, *no_cells

    def has_function(self, method: str) -> bool:
        return any(split_name(name)[0] == method for name in self.functions)

    def update_state(self, state: StateArrays, events: Cells, times: Int64[np.ndarray, " events"]) -> StateArrays:
        """Returns the state after some later events, which are in time order."""
        if self.keeps_state:
            return self._update_encoder_state(state, events, times)
        if self.history_length:
            return self._keep_latest_events(state, events, times)
        return state

    def score(self, state: StateArrays, candidates: Cells, time: int) -> Float[np.ndarray, "candidates outputs"]:
        padded_state, length = self._pad_state(state)
        function = self.functions[_join_name("score", length)]
        device_time = split_time(np.array(time))

        count = len(next(iter(candidates.values())))
        size = _choose_batch_size(count, length)
        if count > 2 * size:  # each call would copy it again. For two calls, that is quicker than `device_put`
            padded_state = jax.device_put(padded_state)
        outputs = []
        for start in range(0, count, size):
            chunk = self._pad_rows(candidates, start, size)
            outputs.append(function(self.weights, padded_state, chunk, device_time))
        return (np.concatenate(outputs) if len(outputs) > 1 else np.asarray(outputs[0]))[:count]

    def embed_user(self, state: StateArrays) -> Float[np.ndarray, "1 width"]:
        return np.asarray(self.functions["user_vector"](self.weights, state))

    def embed_items(self, items: Cells) -> Float[np.ndarray, "items width"]:
        return np.asarray(self.functions["item_vectors"](self.weights, items))

    def compile(self) -> None:
        """Calls each function in every shape that a request can give it."""
        if self.keeps_state:
            self._make_state_of_blank_events(_SMALL_CHUNK)
            self._make_state_of_blank_events(_LARGE_CHUNK)
        if self.has_function("user_vector"):
            self.embed_user(self.initial_state)
        if self.has_function("score"):
            candidate = make_blank_candidate(self.fitted)
            for length in _list_length_classes(self.history_length):
                state = self._make_state_of_blank_events(length)
                for size in _list_batch_sizes(length):
                    self.score(state, repeat_rows(candidate, 2 * size), time=0)

    def _update_encoder_state(
        self, state: StateArrays, events: Cells, times: Int64[np.ndarray, " events"]
    ) -> StateArrays:
        size = _SMALL_CHUNK if len(times) <= 4 * _SMALL_CHUNK else _LARGE_CHUNK
        function = self.functions[_join_name("advance", size)]
        for start in range(0, len(times), size):
            chunk = slice(start, start + size)
            cells = {}
            for name, blank in self.blank_event.items():
                cells[name] = pad_to(events[name][chunk], (size, *blank.shape[1:]))
            device_times = split_time(pad_to(times[chunk], (size,)))
            count = np.array(len(times[chunk]), np.int32)  # JAX takes an array sooner than a scalar
            state = function(self.weights, state, cells, device_times, count)
        return tuple(map(np.asarray, state))

    def _keep_latest_events(
        self, state: StateArrays, events: Cells, times: Int64[np.ndarray, " events"]
    ) -> StateArrays:
        new_columns = [times, *(events[name] for name in self.blank_event)]
        columns = []
        for old, new in zip(state, new_columns, strict=True):
            latest = new[-self.history_length :]
            as_wide_as_old = pad_to(latest, (len(latest), *old.shape[1:]))
            columns.append(np.concatenate([old, as_wide_as_old])[-self.history_length :])
        return tuple(columns)

    def _make_state_of_blank_events(self, count: int) -> StateArrays:
        events = repeat_rows(self.blank_event, count)
        return self.update_state(self.initial_state, events, np.zeros(count, np.int64))

    def _pad_state(self, state: StateArrays) -> tuple[Any, int]:
        """Returns a state as `score` takes it, and the length that its events were padded to, or 0."""
        if not self.history_length:
            return state, 0
        times, *columns = state
        length = next(size for size in _list_length_classes(self.history_length) if size >= len(times))
        cells = self._pad_rows(dict(zip(self.blank_event, columns, strict=True)), 0, length)
        device_times = split_time(pad_to(times, (length,)))
        return (cells, device_times, np.int32(len(times))), length

    def _pad_rows(self, cells: Cells, start: int, size: int) -> Cells:
        """Returns `size` rows from `start` on. Cells of `ids` are padded to the limit, so that none is a new shape."""
        padded = {}
        for name, column in cells.items():
            cell_shape = (self.max_ids, 2) if name in self._lists_of_ids else column.shape[1:]
            padded[name] = pad_to(column[start:] if start else column, (size, *cell_shape))
        return padded

    @functools.cached_property
    def _lists_of_ids(self) -> set[str]:
        return {field.name for field in self.fitted.fields if field.kind == "ids"}


def name_functions(methods: Iterable[str], keeps_state: bool, history_length: int) -> list[str]:
    """Returns the names of a network's functions of these `methods`, and of those that update its encoder's state.

    An exported function takes one number of events. So there is a name for each, such as `score_64` and `score_256`.
    """
    names = []
    if keeps_state:
        names += [_join_name("advance", size) for size in (_SMALL_CHUNK, _LARGE_CHUNK)]
    for method in methods:
        if method == "score":
            names += [_join_name(method, length) for length in _list_length_classes(history_length)]
        else:
            names.append(method)
    return names


def _join_name(method: str, events: int) -> str:
    return f"{method}_{events}" if events else method


def split_name(name: str) -> tuple[str, int]:
    """Returns a function's method and its number of events: score_64 -> (score, 64), score -> (score, 0)."""
    method, _, events = name.rpartition("_")
    if events.isdecimal():
        return method, int(events)
    return name, 0


def _list_length_classes(history_length: int) -> list[int]:
    """Returns the lengths that the latest events are padded to. For a network that is given none, that is [0]."""
    shorter = [length for length in _LENGTH_CLASSES if length < history_length]
    return [*shorter, history_length]


def _list_batch_sizes(history_length: int) -> list[int]:
    """Returns the numbers of candidates that one call may score, beside a history of this length."""
    if not history_length:
        return list(_BATCH_SIZES)
    most_pairs = _MOST_PAIRS_ON_A_CPU if jax.default_backend() == "cpu" else _MOST_PAIRS_ELSEWHERE
    most_candidates = _round_up_to_power_of_two(most_pairs // history_length)
    return sorted({min(size, most_candidates) for size in _BATCH_SIZES})


def _choose_batch_size(count: int, history_length: int) -> int:
    """Returns the smallest size that takes the candidates in two calls, or else the largest."""
    sizes = _list_batch_sizes(history_length)
    return next((size for size in sizes if count <= 2 * size), sizes[-1])


def _round_up_to_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()

"""A Flax model as the plain functions that a `Runtime` calls. runtime.py lists their arguments.

An encoder's state may be any pytree. It enters and leaves these functions as a flat tuple of arrays, so that nothing
else in serving depends on its type.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float, Int

from hetero_mmoe import compiling
from hetero_mmoe.batch import Batch, Impressions, Timelines
from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import quadratic
from hetero_mmoe.model.ranker import Encoded, Ranker
from hetero_mmoe.serving.cells import COUNTS
from hetero_mmoe.serving.runtime import Function, Runtime, name_functions, split_name
from hetero_mmoe.serving.state import StateArrays

Weights = Sequence[jax.Array]

_LOGGER = logging.getLogger("hetero_mmoe")
# What JAX raises where a symbolic size must be a number. For `len`, it is a plain `TypeError`.
_SYMBOL_ERRORS = (jax.errors.InconclusiveDimensionOperation, TypeError, ValueError, NotImplementedError)
_TRIAL_CANDIDATES = 8


class ModelFunctions:
    """What a ranker and a next-item model share: their weights, and the way that they take a history.

    Attributes:
        model: The Flax module.
        weight_paths: The paths of the parameters, in the order in which the functions take them.
        blank_event: One row of cells for each field of the events that the model reads.
        keeps_state: Whether its encoder has a state. Otherwise it is given the latest events, if it reads any.
        initial_encoder_state: The arrays of that state before any event.
    """

    def __init__(self, model: Any, weight_paths: Sequence[str], blank_event: Cells, keeps_state: bool) -> None:
        self.model = model
        self.weight_paths = tuple(weight_paths)
        self.blank_event = blank_event
        self.keeps_state = keeps_state
        self._initial_state = ()
        if keeps_state:
            timelines = add_batch_axis(Timelines(blank_event, np.zeros((1, 2), np.int32)))
            self._initial_state = jax.tree.map(jnp.asarray, model.initial_state(timelines))
        self.initial_encoder_state: StateArrays = tuple(map(np.asarray, self._flatten_state(self._initial_state)))

    def build_runtime(
        self, methods: Iterable[str], params: dict[str, Array], fitted: Fitted, config: Config
    ) -> Runtime:
        """Returns a runtime with the functions of these `methods`, and with `advance` if there is a state."""
        is_given_events = bool(self.blank_event) and not self.keeps_state
        history_length = config.data.history_length if is_given_events else 0
        return Runtime(
            functions=self.jit(name_functions(methods, self.keeps_state, history_length)),
            weights=jax.device_put([params[path] for path in self.weight_paths]),
            fitted=fitted,
            blank_event=self.blank_event,
            initial_encoder_state=self.initial_encoder_state,
            history_length=history_length,
            max_ids=config.data.max_ids,
            config=config,
            weight_paths=self.weight_paths,
        )

    def jit(self, names: Iterable[str]) -> dict[str, Function]:
        """Returns the methods by a runtime's names for them. One method serves `score_64` and `score_256` alike."""
        methods = {name: split_name(name)[0] for name in names}
        jitted = {method: compiling.jit(getattr(self, method)) for method in set(methods.values())}
        return {name: jitted[method] for name, method in methods.items()}

    def advance(
        self, weights: Weights, arrays: Sequence[Array], events: Cells, times: Int[Array, "N 2"], count: Int[Array, ""]
    ) -> tuple[Array, ...]:
        timelines = add_batch_axis(Timelines(events, times))
        timeline = jnp.zeros(1, jnp.int32)
        state = self.bind(weights).update_state(timelines, timeline, count[None], self.unflatten_state(arrays))
        self._check_same_shapes(state)
        return self._flatten_state(state)

    def bind(self, weights: Weights) -> Any:
        params = dict(zip(self.weight_paths, weights, strict=True))
        return self.model.bind({"params": unflatten_dict(params, sep="/")})

    def unflatten_state(self, arrays: Sequence[Array]) -> Any:
        """Returns the encoder's state, in the encoder's own type."""
        initial_leaves, structure = jax.tree.flatten(self._initial_state)
        leaves = [array.view(like.dtype) for array, like in zip(arrays, initial_leaves, strict=True)]
        return jax.tree.unflatten(structure, leaves)

    def _flatten_state(self, state: Any) -> tuple[Array, ...]:
        """NumPy's files cannot name a type that JAX added, such as bfloat16. Its bits travel as unsigned integers."""
        arrays = []
        for leaf in jax.tree.leaves(state):
            is_added_type = leaf.dtype.isbuiltin == 2  # as NumPy marks the types of other packages
            arrays.append(leaf.view(f"u{leaf.dtype.itemsize}") if is_added_type else leaf)
        return tuple(arrays)

    def _check_same_shapes(self, state: Any) -> None:
        """Stored states are read in the initial one's types and shapes, so one that differed would be misread."""
        before = _describe_leaves(self._initial_state)
        after = _describe_leaves(state)
        if before != after:
            raise InputError(
                f"The encoder's empty state is {before}, and after some events it is {after}. "
                "Give both the same types and shapes."
            )


class RankerFunctions(ModelFunctions):
    def __init__(self, model: Ranker, weight_paths: Sequence[str], blank_event: Cells) -> None:
        super().__init__(model, weight_paths, blank_event, keeps_state=bool(blank_event) and model.config.keeps_state)
        self._refuses_symbolic_size = False

    def score(
        self, weights: Weights, state_arrays: Any, candidates: Cells, time: Int[Array, " 2"]
    ) -> Float[Array, "candidates tasks"]:
        """Maps the encoding of a batch of one over the candidates, so that what they share is computed once."""
        state = None
        timeline = Timelines({}, np.zeros((0, 2), np.int32))
        cutoff = 0
        if self.keeps_state:
            state = self.unflatten_state(state_arrays)
        elif self.blank_event:
            events, times, cutoff = state_arrays
            timeline = Timelines(events, times)

        def encode_one(candidate: dict[str, Any]) -> Encoded:
            cells = {name: cell for name, cell in candidate.items() if name != COUNTS}
            impression = Impressions(cells, time, jnp.int32(0), cutoff, candidate.get(COUNTS))
            batch = add_batch_axis(Batch(timeline, impression))
            model = self.bind(weights)
            return jax.tree.map(lambda leaf: leaf[0], model.encode(batch, model.embed(batch), state))

        with quadratic.portable():  # an export must run on any device, so it cannot have a kernel of cuDNN
            return self._predict(weights, jax.vmap(encode_one)(candidates))

    def _predict(self, weights: Weights, encoded: Encoded) -> Float[Array, "candidates tasks"]:
        """Runs the mixture on all candidates as one batch. Mapped over them, CIN would transpose its largest array."""

        def predict(rows: Encoded) -> Float[Array, "rows tasks"]:
            return self.bind(weights).predict(rows).logits

        count = jax.tree.leaves(encoded)[0].shape[0]
        if not jax.export.is_symbolic_dim(count):  # it is a symbol only in an export
            return predict(encoded)
        if not self._refuses_symbolic_size:
            try:
                return predict(encoded)
            except _SYMBOL_ERRORS as error:
                # An error that has another cause than the symbol is raised again here.
                trial = jax.tree.map(lambda leaf: leaf[:1].repeat(_TRIAL_CANDIDATES, axis=0), encoded)
                jax.eval_shape(predict, trial)
                self._refuses_symbolic_size = True
                _warn_of_slow_export(error)
        return jax.vmap(lambda row: predict(add_batch_axis(row))[0])(encoded)


def _warn_of_slow_export(error: Exception) -> None:
    cause, _, _ = str(error).partition("\n")
    _LOGGER.warning(
        f"The mixture or an expert needs the batch size as a number, and in an export it is a symbol ({cause}). "
        "So the export maps them over the candidates, which can be slower. Write `x.shape[0]` in place of `len(x)`, "
        "and use it only in shapes."
    )


def add_batch_axis(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)


def _describe_leaves(tree: Any) -> str:
    """Returns a text such as "int32[1, 4], bool[1]"."""
    return ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree))

"""The rules that take a run to check. A ranker scores random rows, and again with something changed."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from hetero_mmoe.batch import Batch, Timelines
from hetero_mmoe.model.contract.random_batches import (
    ROWS,
    hide_future_from_all,
    make_future_differ,
    make_future_match,
    make_random_batch,
    put_another_user_first,
    replace_future,
    replace_other_rows,
)
from hetero_mmoe.model.contract.shapes import BrokenRule, checking_layer_names, checking_shapes
from hetero_mmoe.model.ranker import Ranker

_BUCKETS = 64  # of every table, whatever the real model has
_SAME_PROGRAM = 1e-5  # the tolerance between two calls of one compiled function
_OTHER_PROGRAM = 1e-3  # and between two functions, which round differently


class _Scores(NamedTuple):
    one_pass: Float[Array, "B tasks"]  # as in scoring a log
    in_training: Float[Array, "B tasks"]  # with the dropout key
    from_state: Float[Array, "B tasks"] | None  # as in serving, if the encoder keeps a state
    expert_outputs: Any  # None unless the mixture has sown them


class Probe:
    """A ranker with small tables and random weights. Making one checks the shapes, and each method a further rule.

    They raise `BrokenRule`.
    """

    def __init__(self, model: Ranker, events: int, counts_shape: tuple[int, ...] | None = None) -> None:
        fields = tuple(dataclasses.replace(field, buckets=_BUCKETS) for field in model.fields)
        self._model = Ranker(fields, model.tasks, dataclasses.replace(model.config, dtype="float32"))
        self._batch = make_random_batch(fields, events, counts_shape)
        self._other_batch = make_random_batch(fields, events, counts_shape, version=1)
        self._has_state = model.config.keeps_state and bool(self._batch.timelines.fields)

        with checking_shapes(model.config, ROWS), checking_layer_names():
            self._params = _add_noise(jax.jit(self._model.init)(jax.random.key(0), self._batch)["params"])
        if self._has_state:
            self._check_state_shapes()
        self._score = jax.jit(self._compute_scores)
        try:
            self._scores = self._score(self._params, self._batch)
        except flax.errors.InvalidRngError:
            raise BrokenRule(
                'the one random key is "dropout", in training, so it must first ask `self.has_rng("dropout")`'
            ) from None

    def check_leaks(self) -> None:
        """In training a row may depend on the others, as with batch statistics. It may never read its future."""
        rule = "a row's score must not depend on the batch's other rows, or on their timelines"
        self._require_no_change(replace_other_rows, rule, in_training=False)
        rule = "an event that is masked out, being at or after a row's cut-off, must change no score"
        for replace in (replace_future, make_future_match, make_future_differ):
            self._require_no_change(replace, rule, in_training=False)
            self._require_no_change(replace, f"{rule}, also in training", in_training=True)

    def check_state(self) -> None:
        if self._has_state:
            _require(
                _is_close(self._scores.from_state, self._scores.one_pass, _OTHER_PROGRAM),
                "a state that takes the events in pieces must give the scores of one pass over them",
            )

    def check_packing(self) -> None:
        """A next-item task puts several users into one timeline, if the encoder says that it keeps them apart."""
        if not any(kind.role == "encoder" and kind.cls.can_be_packed for kind in self._model.config.users_kinds):
            return
        events = 2
        after_one = self._score(self._params, put_another_user_first(self._batch, self._batch, events))
        after_another = self._score(self._params, put_another_user_first(self._batch, self._other_batch, events))
        rows = self._batch.impressions.cutoff > events
        _require(
            _is_close(after_one.one_pass[rows], after_another.one_pass[rows], _SAME_PROGRAM),
            "it sets `can_be_packed`, so no event before a gap of over a thousand years may change a score",
        )

    def check_padding(self) -> None:
        """Serving pads timelines to other lengths than training does, and has not one for each row."""

        def add_padding(cells: np.ndarray, padding: np.ndarray) -> np.ndarray:
            longer = np.concatenate([cells, padding[:, :8]], axis=1)
            return np.concatenate([longer, longer[:1]])

        timelines = jax.tree.map(add_padding, self._batch.timelines, self._other_batch.timelines)
        padded = self._score(self._params, self._batch._replace(timelines=timelines))
        is_same = _is_close(padded.one_pass, self._scores.one_pass, _OTHER_PROGRAM)
        _require(is_same, "more padding must change no score")

    def check_gradients(self) -> None:
        """Runs the model as a training step does, with the dropout key and the auxiliary losses."""

        def compute_loss(params: Any) -> Array:
            rngs = {"dropout": jax.random.key(1)}
            output, sown = self._model.apply({"params": params}, self._batch, rngs=rngs, mutable="losses")
            return sum(jnp.sum(term) for term in jax.tree.leaves((output.logits, sown)))  # type: ignore

        is_finite = np.isfinite(self._scores.one_pass).all(axis=1)
        _require(is_finite[self._batch.impressions.cutoff > 0].all(), "scores must be finite, also for missing cells")
        _require(is_finite.all(), "an empty history must give finite scores")
        loss_and_gradients = jax.jit(jax.value_and_grad(compute_loss))(self._params)
        _require(
            all(np.isfinite(array).all() for array in jax.tree.leaves(loss_and_gradients)),
            "auxiliary losses and gradients must be finite, also for an empty history and for missing cells",
        )

    def check_logit_bias(self) -> None:
        """Calibration relies on `Ranker.shift_logits`."""
        rule = "its logits are not those of `run_towers`, so it must set `ends_in_towers = False`"
        shifts = np.ones(len(self._model.tasks))
        try:
            params = self._model.shift_logits(flatten_dict(self._params, sep="/"), shifts)
        except KeyError:
            raise BrokenRule(rule) from None
        shifted = self._score(unflatten_dict(params, sep="/"), self._batch)
        _require(_is_close(shifted.one_pass - 1, self._scores.one_pass, _OTHER_PROGRAM), rule)

    def check_expert_outputs(self) -> None:
        if self._scores.expert_outputs is None:
            mixtures = [kind.cls for kind in self._model.config.users_kinds if kind.role == "mixture"]
            raise BrokenRule("train.decorrelation needs a mixture that calls `run_experts`", *mixtures)

    def _require_no_change(self, replace: Callable[[Batch, Batch, int], Batch], rule: str, in_training: bool) -> None:
        """Requires that each row's scores stay as they are when `replace` changes what that row must not read."""
        for row in range(ROWS):
            batches = [self._batch, replace(self._batch, self._other_batch, row)]
            if in_training:  # so that no other row sees the changed events, and passes them on
                batches = [hide_future_from_all(batch, row) for batch in batches]
            logits = [_get_logits(self._score(self._params, batch), in_training) for batch in batches]
            for before, after in zip(*logits, strict=True):
                _require(_is_close(before[row], after[row], _SAME_PROGRAM), rule)

    def _check_state_shapes(self) -> None:
        """A state of two users with one event each must be like one of two cuts of any timelines."""
        timelines = self._batch.timelines
        short_timelines = jax.tree.map(lambda cells: cells[:2, :1], timelines)
        update = functools.partial(self._model.apply, {"params": self._params}, method="update_state")
        initial = jax.eval_shape(self._model.initial_state, short_timelines)
        updated = jax.eval_shape(update, timelines, jnp.arange(2), jnp.arange(2))
        describe = functools.partial(jax.tree.map, lambda array: f"{array.dtype}{array.shape}")
        _require(
            describe(initial) == describe(updated) and all(a.shape[:1] == (2,) for a in jax.tree.leaves(initial)),
            "its state must keep its structure, types and shapes, and each array's first axis must be over timelines",
        )

    def _compute_scores(self, params: Any, batch: Batch) -> _Scores:
        with jax.default_matmul_precision("highest"):  # or a GPU's rounding would exceed the tolerance
            output, sown = self._model.apply({"params": params}, batch, mutable="intermediates")
            in_training: Any = self._model.apply({"params": params}, batch, rngs={"dropout": jax.random.key(1)})
            from_state = _score_in_pieces(self._model.bind({"params": params}), batch) if self._has_state else None
        expert_outputs = sown.get("intermediates", {}).get("mixture", {}).get("expert_outputs")
        return _Scores(output.logits, in_training.logits, from_state, expert_outputs)


def _score_in_pieces(model: Ranker, batch: Batch) -> Float[Array, "B tasks"]:
    """Returns the logits from a state for each row, which has taken the row's events in two pieces."""
    impressions = batch.impressions
    rows = jnp.arange(len(impressions.cutoff))
    length = batch.timelines.time.shape[1]

    def take_piece(state: Any, start_and_count: tuple[Array, Array]) -> tuple[Any, None]:
        start, count = start_and_count
        index = (impressions.timeline[:, None], (start[:, None] + jnp.arange(length)[None]).clip(max=length - 1))
        piece: Timelines = jax.tree.map(lambda cells: cells[index], batch.timelines)
        # A module cannot be called across a scan, so this applies a new one.
        return model.apply(model.variables, piece, rows, count, state, method="update_state"), None

    first_count = impressions.cutoff * 2 // 3
    starts = jnp.stack([jnp.zeros_like(first_count), first_count])
    counts = jnp.stack([first_count, impressions.cutoff - first_count])
    empty = model.initial_state(jax.tree.map(lambda cells: cells[impressions.timeline], batch.timelines))
    state, _ = jax.lax.scan(take_piece, empty, (starts, counts))
    return model.predict(model.encode(batch, model.embed(batch), state)).logits


def _add_noise(params: Any) -> Any:
    """A weight that starts at zero would hide whatever goes through it."""
    random = np.random.default_rng(0)

    def perturb(weights: Array) -> np.ndarray:
        fan_in = math.prod(weights.shape[:-1])
        noise = random.normal(0, min(0.1, fan_in**-0.5), weights.shape)
        return np.asarray(np.asarray(weights) + noise, weights.dtype)

    return jax.tree.map(perturb, params)


def _get_logits(scores: _Scores, in_training: bool) -> list[np.ndarray]:
    chosen = [scores.in_training] if in_training else [scores.one_pass, scores.from_state]
    return [np.asarray(logits) for logits in chosen if logits is not None]


def _is_close(first: Any, second: Any, tolerance: float) -> bool:
    return np.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)


def _require(is_kept: Any, rule: str) -> None:
    if not is_kept:
        raise BrokenRule(rule)

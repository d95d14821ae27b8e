"""The contract that every expert, encoder and attention must keep, as one check."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hetero_mmoe.batch import Batch, Field, Impressions, Task, Timelines
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.errors import InputError
from hetero_mmoe.model.kinds import build
from hetero_mmoe.model.ranker import Ranker
from hetero_mmoe.registry import kind_of

_NAME, _WIDTH, _LENGTH = "checked", 8, 6
_CUTOFFS = np.array([0, 1, 3, _LENGTH], np.int32)
_FIELDS = (Field("item", "vector", 3, on_event=True), Field("price", "number"))
_SMALL = ModelConfig(width=_WIDTH, ffn=8, latents=2, window=4, experts=("mlp",), expert_width=4, tower=())


def check_contract(cls: type, **settings: Any) -> None:
    """Raises an AssertionError that says which rule the class breaks, when it is part of a small ranker.

    Args:
        cls: A subclass of `Expert`, `Encoder` or `Attention`. It need not be registered.
        **settings: Values for its own fields.

    Example:
        >>> from hetero_mmoe.model import Dcn
        >>> check_contract(Dcn, rank=2)
    """
    kind = kind_of(cls, _NAME, "unknown")
    kind_settings = {f"{_NAME}.{field}": value for field, value in settings.items()}
    choice: dict[str, Any] = {"experts": (_NAME,)} if kind.role == "expert" else {kind.role: _NAME}
    config = dataclasses.replace(_SMALL, outside=(kind,), kind_settings=kind_settings, **choice)

    def require(is_kept: Any, rule: str) -> None:
        if not is_kept:
            raise AssertionError(f"{cls.__name__} breaks the contract: {rule}.")

    if not config.keeps_state:
        require(*_has_its_shape(build(kind.role, _NAME, config), kind.role, _WIDTH))
    model, random = Ranker(_FIELDS, (Task("click"),), config), np.random.default_rng(0)
    items = random.normal(size=(len(_CUTOFFS), _LENGTH + 3, 3)).astype(np.float32)
    batch = _batch(items[:, :_LENGTH], np.arange(len(_CUTOFFS)))
    variables = jax.jit(model.init)(jax.random.key(0), batch)
    variables = jax.tree.map(lambda x: x + random.normal(0, 0.1, x.shape).astype(x.dtype), variables)  # no zeros

    def total(variables: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
        logits = model.apply(variables, batch).logits  # type: ignore[union-attr]
        return logits.sum(), logits

    score = jax.jit(jax.grad(total, has_aux=True))
    gradient, logits = score(variables, batch)
    require(np.isfinite(logits[1:]).all(), "scores must be finite")
    require(
        all(np.isfinite(x).all() for x in (logits, *jax.tree.leaves(gradient))),
        "an empty history must give finite scores and gradients",
    )

    is_later = (np.arange(_LENGTH)[None] >= _CUTOFFS[:, None])[..., None]
    changed = score(variables, _batch(np.where(is_later, 5, 1) * items[:, :_LENGTH], np.arange(len(_CUTOFFS))))[1]
    require(np.allclose(changed, logits, atol=1e-5), "an event that is masked out, and so later, must change no score")
    same_rows = score(variables, _batch(items[:, :_LENGTH], np.array([2, 2, 2, 3])))[1]
    require(
        np.allclose(same_rows[2:], logits[2:], atol=1e-5), "a row's score must not depend on the batch's other rows"
    )
    padded = jax.jit(total)(variables, _batch(items, np.arange(len(_CUTOFFS))))[1]
    require(np.allclose(padded, logits, atol=1e-5), "more padding must change no score")


def check_shapes(config: ModelConfig) -> None:
    """Refuses a model in which one of the user's own classes breaks the part of the contract that needs no run."""
    for kind in (kind for kind in config.outside if not getattr(kind.cls, "keeps_state", False)):
        is_kept, rule = _has_its_shape(build(kind.role, kind.name, config), kind.role, config.width)
        if not is_kept:
            raise InputError(f"{kind.cls.__name__}, the {kind.role} {kind.name!r}, cannot be used: {rule}.")


def _has_its_shape(module: Any, role: str, width: int) -> tuple[bool, str]:
    """Returns whether the module has the right variables and result, and the rule for that in words."""
    rows, length = 3, 5
    tokens, mask = jnp.zeros((rows, length, width)), jnp.ones((rows, length), bool)
    inputs = {"expert": [tokens], "attention": [tokens, mask], "encoder": [tokens[:, 0], tokens, mask]}[role]
    result, variables = jax.eval_shape(module.init_with_output, jax.random.key(0), *inputs)
    if others := sorted(set(variables) - {"params"}):
        return False, f"it must keep only `params`, and it has `{others[0]}`"
    if role == "expert":
        return getattr(result, "shape", ())[:-1] == (rows,), "it must return [batch, features]"
    if role == "attention":
        return getattr(result, "shape", ()) == tokens.shape, "it must return [batch, tokens, width], like its input"
    intent, weights = result if isinstance(result, tuple) and len(result) == 2 else (mask, None)
    fits = intent.shape[::2] == (rows, width) and (weights is None or weights.shape[::2] == (rows, length))
    return fits, "it must return the intent [batch, any, width], and the weights [batch, heads, events] or None"


def _batch(items: np.ndarray, rows: np.ndarray) -> Batch:
    """The impressions `rows`, whose timelines have the events `items`, a second apart."""
    count, length, _ = items.shape
    seconds = np.stack([np.zeros(length), np.arange(length) * 10**6], axis=-1).astype(np.int32)
    candidates = {"item": np.sin(rows[:, None] + np.arange(3)[None]), "price": rows / count}
    return Batch(
        Timelines({"item": items.astype(np.float32)}, np.broadcast_to(seconds, (count, length, 2))),
        Impressions(
            {name: cells.astype(np.float32) for name, cells in candidates.items()},
            np.ones((count, 2), np.int32),
            rows.astype(np.int32),
            _CUTOFFS[rows],
        ),
    )

"""Hetero-MMoE, with a gate and a tower for each task, and the mixtures that it is compared with."""

from collections.abc import Sequence
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hetero_mmoe.errors import InputError
from hetero_mmoe.model.experts import INITIAL_BIAS, Expert, Mlp
from hetero_mmoe.model.together import FEWEST, together

Mixed = tuple[Float[Array, "B tasks"], Float[Array, "B tasks E"]]
"""The logits and the gate weights, in float32."""


class HeteroMMoE(nn.Module):
    """logit_t = tower_t(sum_e softmax(gate_t(x))_e norm(P_e expert_e(x)))

    The projection P brings each expert to one width, and the norm to one scale. Without the norm, a
    gate follows the size of an expert's output instead of its merit.

    Attributes:
        experts: Any number and mix. Each gets a vector for every field.
        tasks: The number of logits.
        width: That of the projections.
        tower: The hidden layers of each task's tower.
        gating: With "one_gate" the tasks share a gate, and with "shared_bottom" the experts count equally.
        own_tables: Whether each expert gets its own share of every vector's columns, and so of every table's.

    Example:
        >>> mixture = HeteroMMoE((Mlp(), Dcn(), Cin()), tasks=2)
        >>> (logits, gates), _ = mixture.init_with_output(jax.random.key(0), jnp.ones((4, 5, 8)))
        >>> logits.shape, gates.shape
        ((4, 2), (4, 2, 3))
    """

    experts: tuple[Expert, ...]
    tasks: int
    width: int = 64
    tower: tuple[int, ...] = (32,)
    gating: Literal["mmoe", "one_gate", "shared_bottom"] = "mmoe"
    own_tables: bool = False

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Mixed:
        inputs = _shares(fields, len(self.experts)) if self.own_tables else [fields] * len(self.experts)
        expert_outputs = _expert_outputs(self.experts, inputs, self.width)
        self.sow("intermediates", "expert_outputs", expert_outputs)
        shape = (len(fields), self.tasks, len(self.experts))
        if self.gating == "shared_bottom":
            gates = jnp.full(shape, 1 / len(self.experts))
        else:
            gates = jnp.broadcast_to(_gates(fields, self.tasks if self.gating == "mmoe" else 1, shape[2]), shape)
        return _towers(_mix(gates, expert_outputs[:, None]), self.tower), gates


class Stem(nn.Module):
    """Shared and task-specific embeddings: each task has a share of every vector's columns, and one share is common.

    Each share has its own copy of the experts. A task's gate mixes all copies, but its loss trains only the
    common one and its own. The gate weights that come back are summed over the copies.
    """

    experts: tuple[Expert, ...]
    tasks: int
    width: int = 64
    tower: tuple[int, ...] = (32,)

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Mixed:
        shares = _shares(fields, self.tasks + 1)
        copies = [_copies(self.experts, share, self.width, f"share_{i}_") for i, share in enumerate(shares)]
        self.sow("intermediates", "expert_outputs", jnp.concatenate(copies, axis=1))
        mixed, gates = [], []
        for task in range(self.tasks):
            choices = [x if i in (task, self.tasks) else jax.lax.stop_gradient(x) for i, x in enumerate(copies)]
            own = jnp.concatenate([shares[task], shares[-1]], axis=-1)
            gates.append(_gates(own, 1, len(copies) * len(self.experts), f"task_{task}_"))
            mixed.append(_mix(gates[-1], jnp.concatenate(choices, axis=1)[:, None]))
        by_kind = jnp.concatenate(gates, axis=1).reshape(len(fields), self.tasks, len(copies), -1).sum(axis=2)
        return _towers(jnp.concatenate(mixed, axis=1), self.tower), by_kind


class Ple(nn.Module):
    """Progressive layered extraction: each task mixes the shared experts with experts of its `own`.

    Below the last level, a further gate mixes all experts, for the shared ones of the next level.
    The gates that come back are the last level's: first the shared experts, then the task's own.
    """

    shared: tuple[Expert, ...]
    own: tuple[Expert, ...]
    tasks: int
    width: int = 64
    tower: tuple[int, ...] = (32,)
    levels: int = 2

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Mixed:
        common, inputs = fields, [fields] * self.tasks
        for level in range(self.levels):
            shared = _copies(self.shared, common, self.width, f"{level}_shared_")
            own = [_copies(self.own, x, self.width, f"{level}_task_{task}_") for task, x in enumerate(inputs)]
            choices = jnp.stack([jnp.concatenate([shared, mine], axis=1) for mine in own], axis=1)
            gates = jnp.concatenate(
                [_gates(x, 1, choices.shape[2], f"{level}_task_{task}_") for task, x in enumerate(inputs)], axis=1
            )
            mixed, everyones = _mix(gates, choices), jnp.concatenate([shared, *own], axis=1)
            inputs = jnp.split(mixed, self.tasks, axis=1)
            if level + 1 < self.levels:
                common = _mix(_gates(common, 1, everyones.shape[1], f"{level}_shared_"), everyones[:, None])
        self.sow("intermediates", "expert_outputs", everyones)
        return _towers(mixed, self.tower), gates


def _shares(fields: Float[Array, "B F D"], count: int) -> list[Float[Array, "B F _"]]:
    if fields.shape[-1] < count:
        raise InputError(f"model.tables needs a model.width of at least {count}, to give each of its sets a column.")
    return jnp.array_split(fields, count, axis=-1)


def _copies(
    experts: Sequence[Expert], fields: Float[Array, "B F D"], width: int, prefix: str
) -> Float[Array, "B E width"]:
    """The outputs of new copies of the experts. Here and below, the parameters belong to the calling module."""
    copies = [expert.copy(name=f"{prefix}expert_{i}") for i, expert in enumerate(experts)]
    return _expert_outputs(copies, [fields] * len(copies), width, prefix)


def _expert_outputs(
    experts: Sequence[Expert], inputs: Sequence[Float[Array, "B F _"]], width: int, prefix: str = ""
) -> Float[Array, "B E width"]:
    """Returns each expert's output for its input, projected and normed."""
    outputs = []
    for i, (expert, fields) in enumerate(zip(experts, inputs, strict=True)):
        project = nn.Dense(width, dtype=fields.dtype, bias_init=INITIAL_BIAS, name=f"{prefix}project_{i}")
        outputs.append(nn.LayerNorm(dtype=fields.dtype, name=f"{prefix}norm_{i}")(project(expert(fields))))
    return jnp.stack(outputs, axis=1)


def _gates(fields: Float[Array, "B F D"], gates: int, experts: int, prefix: str = "") -> Float[Array, "B gates E"]:
    gate = nn.DenseGeneral((gates, experts), axis=(1, 2), kernel_init=nn.initializers.zeros, name=f"{prefix}gate")
    return nn.softmax(gate(fields))


def _mix(gates: Float[Array, "B gates E"], expert_outputs: Float[Array, "B #gates E W"]) -> Float[Array, "B gates W"]:
    return (gates.astype(expert_outputs.dtype)[..., None] * expert_outputs).sum(axis=2)


def _towers(mixed: Float[Array, "B tasks W"], hidden: tuple[int, ...]) -> Float[Array, "B tasks"]:
    towers = [Mlp(hidden, name=f"tower_{task}") for task in range(mixed.shape[1])]
    logits = [nn.Dense(1, name=f"logit_{task}") for task in range(mixed.shape[1])]
    if len(towers) >= FEWEST:
        return together(logits, together(towers, mixed.swapaxes(0, 1)[:, :, None]))[..., 0].T
    return jnp.concatenate([logits[task](tower(mixed[:, task, None])) for task, tower in enumerate(towers)], axis=-1)

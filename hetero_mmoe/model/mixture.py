"""Hetero-MMoE: experts of different kinds, and a gate and a tower for each task."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hetero_mmoe.model.experts import Expert, Mlp


class HeteroMMoE(nn.Module):
    """logit_t = tower_t(sum_e softmax(gate_t(x))_e norm(P_e expert_e(x)))

    The projection P brings each expert to one width, and the norm to one scale. Without the norm, a
    gate follows the size of an expert's output instead of its merit.
    """

    experts: tuple[Expert, ...]
    tasks: int
    width: int = 64
    tower: tuple[int, ...] = (32,)

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> tuple[Float[Array, "B tasks"], Float[Array, "B tasks E"]]:
        """Returns the logits and the gate weights, in float32."""
        dtype, opinions = fields.dtype, []
        for i, expert in enumerate(self.experts):
            projected = nn.Dense(self.width, dtype=dtype, name=f"project_{i}")(expert(fields))
            opinions.append(nn.LayerNorm(dtype=dtype, name=f"norm_{i}")(projected))
        gate = nn.DenseGeneral(
            (self.tasks, len(self.experts)), axis=(1, 2), kernel_init=nn.initializers.zeros, name="gate"
        )
        gates = nn.softmax(gate(fields))
        mixed = (gates.astype(dtype)[..., None] * jnp.stack(opinions, axis=1)[:, None]).sum(axis=2)
        logits = [
            nn.Dense(1, name=f"logit_{task}")(Mlp(self.tower, name=f"tower_{task}")(mixed[:, task, None]))
            for task in range(self.tasks)
        ]
        return jnp.concatenate(logits, axis=-1), gates

"""FinalMLP (Mao et al. 2023, arXiv 2304.00902)."""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hetero_mmoe.config import ModelConfig, Range
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import ConcatMixture, Mlp, register_mixture


@register_mixture("finalmlp")
class FinalMlp(ConcatMixture):
    """Two streams behind feature gates, joined by a bilinear form. With e the concatenated fields, for stream s:

        o_s   = MLP_s(2 sigmoid(Gate_s(x_s)) * e)
        logit = b + w_1 . o_1 + w_2 . o_2 + sum_h o_1h' W_h o_2h

    The streams are the two `model.experts`, and each head h takes an equal piece of both outputs.

    Departures from the paper:
        - Both streams have the layers of `model.mlp.hidden`. The paper tunes their sizes apart.
        - A gate reads the same vectors as the streams. The authors' code gives it tables of its own.
        - Each task has its own b, w and W, and a learned factor on the bilinear term, which starts at 1.

    Attributes:
        first_context: The fields that the first stream's gate reads, such as the user's. With none, it reads a learned
            vector.
        second_context: The fields that the second stream's gate reads, such as the item's.
        gate_hidden: The widths of each gate's hidden layers.
        heads: The number of heads of the bilinear fusion, which must divide each stream's last layer.
    """

    first_context: tuple[str, ...] = ()
    second_context: tuple[str, ...] = ()
    gate_hidden: tuple[Annotated[int, Range(1)], ...] = (64,)
    heads: Annotated[int, Range(1)] = 4

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        super().check_config(config)
        if len(config.experts) != 2:
            raise InputError("model.mixture=finalmlp has two streams, so it needs two model.experts, such as mlp,mlp.")

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> tuple[Float[Array, "B tasks"], None]:
        first = self.experts[0](fields * self._compute_gate(fields, self.first_context, "first"))
        second = self.experts[1](fields * self._compute_gate(fields, self.second_context, "second"))

        first_heads = self._split_heads(first)
        second_heads = self._split_heads(second)
        shape = (self.tasks, self.heads, first_heads.shape[2], second_heads.shape[2])
        kernel = self.param("bilinear", nn.initializers.normal((first.shape[1] * shape[3]) ** -0.5), shape)
        bilinear = jnp.einsum("bhi,thij,bhj->bt", first_heads, kernel, second_heads)
        return self.run_towers(jnp.concatenate([first, second], axis=1)[:, None], bilinear[:, :, None]), None

    @nn.nowrap
    def _compute_gate(
        self, fields: Float[Array, "B F D"], context: tuple[str, ...], stream: str
    ) -> Float[Array, "#B F D"]:
        if context:
            inputs = self.select_fields(fields, context)
        else:
            learned = self.param(f"{stream}_context", nn.initializers.zeros, (1, 1, fields.shape[2]))
            inputs = jnp.asarray(learned, fields.dtype)
        hidden = Mlp(self.gate_hidden, name=f"{stream}_gate_hidden")(inputs)
        return 2 * nn.sigmoid(nn.DenseGeneral(fields.shape[1:], dtype=fields.dtype, name=f"{stream}_gate")(hidden))

    @nn.nowrap
    def _split_heads(self, output: Float[Array, "B W"]) -> Float[Array, "B heads d"]:
        if output.shape[1] % self.heads:
            raise InputError(f"model.finalmlp.heads ({self.heads}) must divide a stream's width ({output.shape[1]}).")
        return output.reshape(len(output), self.heads, output.shape[1] // self.heads)

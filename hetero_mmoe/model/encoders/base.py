"""What every encoder is."""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array, Bool, Float

from hetero_mmoe.config import ModelConfig


class Encoder(nn.Module):
    """Turns a candidate and its user's events into vectors of intent, which the experts take beside the fields.

    Attributes:
        config: The model's settings, such as its `width`.
        keeps_state: Whether it encodes events without the candidate into a memory, as `StreamingEncoder` does.
            Such an encoder is trained in passes over timelines, and can be served from user states.
    """

    config: ModelConfig
    role: ClassVar = "encoder"
    shared_keys: ClassVar[tuple[str, ...]] = ()
    keeps_state: ClassVar = False

    def __call__(
        self, candidate: Float[Array, "B D"], events: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> tuple[Float[Array, "B intents D"], Float[Array, "B H N"] | None]:
        """Returns the intent, and for the report each event's weight in it, or None.

        The `events` are oldest first. Where `mask` is false they are padding or the future, which come last and
        may hold any numbers.
        """
        raise NotImplementedError

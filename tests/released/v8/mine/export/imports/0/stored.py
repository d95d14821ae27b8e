import flax.linen as nn

from hetero_mmoe.model import Expert, register_expert


@register_expert("stored")
class Stored(Expert):
    units: int = 4

    @nn.compact
    def __call__(self, fields):
        return nn.tanh(nn.Dense(self.units)(fields.reshape(len(fields), -1)))

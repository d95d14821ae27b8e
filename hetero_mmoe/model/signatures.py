"""Fixed random vectors for ids, by which attention can recognise an id that its table has not learned."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from hetero_mmoe.batch import Field
from hetero_mmoe.model.embedding import mix_bits
from hetero_mmoe.model.field_embed import is_present

_SCALE = 0.3  # three times that of a new embedding, so that an event's other fields do not drown it
_BITS = 32


def compute_signatures(field: Field, cells: UInt32[Array, "... 2"], width: int) -> Float[Array, "... width"]:
    """Returns random signs that follow from each id's fingerprint alone. Stored models depend on these very signs.

    A missing id gets zeros, and a cell of several ids their mean.
    """
    low = cells[..., :1]
    high = cells[..., 1:]
    word_numbers = np.arange(math.ceil(width / _BITS), dtype=np.uint32)
    words = mix_bits(low ^ mix_bits(high + np.expand_dims(word_numbers, tuple(range(cells.ndim - 1)))))
    shifts = np.expand_dims(np.arange(_BITS, dtype=np.uint32), tuple(range(words.ndim)))
    bits = (words[..., None] >> shifts) & 1
    bits = bits.reshape(*cells.shape[:-1], -1)[..., :width]

    is_counted = is_present(cells)[..., None]
    signatures = jnp.where(bits == 1, _SCALE, -_SCALE) * is_counted
    if field.kind == "ids":
        return signatures.sum(axis=-2) / is_counted.sum(axis=-2).clip(min=1)
    return signatures

import jax
import numpy as np

from hetero_mmoe.devices.packed_inputs import pack, unpack


def test_each_device_unpacks_its_own_part_bit_for_bit():
    inputs = {
        "numbers": np.float32([[np.nan, -0.0], [np.inf, 1e-3]]),
        "flags": np.array([[True], [False]]),
        "rest": (np.int32([-1, 2**31 - 1]), np.zeros((2, 0, 2), np.uint32), np.broadcast_to(np.uint32(7), (2, 3))),
    }
    found = jax.vmap(unpack)(pack(inputs))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), jax.device_get(found), inputs)

"""Where arrays live, and how one per-device function is spread over all devices: by pmap, or over a mesh."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import NamedSharding, P
from jax.flatten_util import ravel_pytree

from hetero_mmoe import compiling
from hetero_mmoe.activity import doing
from hetero_mmoe.config import TrainConfig
from hetero_mmoe.devices.packed_inputs import PackedInputs, pack, unpack
from hetero_mmoe.model.fields import FieldModel

AXIS = "devices"
SMALL_ARRAY = 2**16
_LONG_RUN = 1000  # steps, in which faster code makes up for its longer compiling


class Placement:
    """Inputs are split along their first axis. All else is replicated, except large tables if they are sharded."""

    def __init__(self, config: TrainConfig, model: FieldModel) -> None:
        self._config = config
        # The streaming encoder's scan costs the same for one timeline as for several.
        self._tokens = config.micro_batch_tokens * (4 if model.config.keeps_state else 1)
        self._mesh = jax.sharding.Mesh(sorted(jax.devices(), key=lambda device: device.process_index), AXIS)
        self.shards_tables = config.shard_tables and not any(n % self._mesh.size for n in model.buckets().values())
        self._sharded = list(model.large_tables().values()) if self.shards_tables else []

    def layout(self, rows: int, length: int) -> tuple[int, int, int]:
        """The shape (devices, micro-batches, rows) that holds `rows` with histories of `length` events."""
        share = -(-rows // self._mesh.size)
        most = max(self._tokens // max(length, 8), 1) if jax.default_backend() == "cpu" else share
        micro_batches = -(-share // most)
        return self._mesh.size, micro_batches, -(-share // micro_batches)

    def own(self, rows: np.ndarray) -> np.ndarray:
        """The part of a layout that this process has to read."""
        return rows[[device.process_index == jax.process_index() for device in self._mesh.devices]]

    def put(self, inputs: Any) -> PackedInputs:
        """Sends this process's part of the inputs to its devices."""
        sharding = NamedSharding(self._mesh, P(AXIS))
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), pack(inputs))

    def sharding(self, path: str) -> NamedSharding:
        """Returns the sharding of the array at `path` in the parameters or in the training state."""
        return NamedSharding(self._mesh, P(AXIS) if any(table in path for table in self._sharded) else P())

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: self.sharding(jax.tree_util.keystr(path)), tree)

    @doing("Drawing the first weights")
    def placed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, computed where it belongs: no device ever holds the whole of a sharded table."""

        def constrained(*arguments: Any) -> Any:
            result = function(*arguments)
            return jax.lax.with_sharding_constraint(result, self.shardings(result))

        return jax.jit(constrained, compiler_options=compiling.options("once"))(*arguments)

    def from_host(self, tree: Any) -> Any:
        """Returns copies on the devices. A step overwrites its state, so no two arrays may share memory."""

        def placed(array: Any, sharding: NamedSharding) -> jax.Array:
            if isinstance(array, jax.Array) and array.sharding == sharding:
                return array
            return jax.make_array_from_callback(array.shape, sharding, lambda part: np.array(array[part]))

        return jax.tree.map(placed, tree, self.shardings(tree))

    @doing("Compiling the training step")
    def training_step(self, step: Callable[..., Any], state: Any, inputs: PackedInputs, steps: int) -> Any:
        """Spreads and compiles `step(state, inputs) -> (state, report)` for so many `steps`, in place."""
        spread = self._spread(step, state, lambda specs: (specs, P()), donated=(0,))
        return spread.lower(state, inputs).compile(compiling.options("long" if steps >= _LONG_RUN else "briefly"))

    @doing("Compiling the model for scoring")
    def forward(self, function: Callable[..., Any], params: Any, inputs: PackedInputs) -> Any:
        """Likewise for `function(params, inputs)`, whose result must be the same on all devices."""
        spread = self._spread(compiling.exact(function), params, lambda _: P(), donated=())
        return spread.lower(params, inputs).compile(compiling.options("briefly"))

    def _spread(self, function: Any, first: Any, out_specs: Callable[[Any], Any], donated: tuple[int, ...]) -> Any:
        def on_device(first: Any, inputs: PackedInputs) -> Any:
            return function(first, unpack(inputs))

        if self._config.parallel == "pmap":
            return jax.pmap(on_device, AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=donated)
        specs = jax.tree.map(lambda sharding: sharding.spec, self.shardings(first))
        mapped = jax.shard_map(
            on_device,
            mesh=self._mesh,
            in_specs=(specs, P(AXIS)),
            out_specs=out_specs(specs),
            check_vma=False,
        )
        return jax.jit(mapped, donate_argnums=donated)


def on_host(tree: Any) -> Any:
    """Returns the arrays as NumPy's, but for sharded tables. On a CPU, that copies nothing."""
    return jax.tree.map(lambda x: np.asarray(x) if getattr(x, "is_fully_replicated", True) else x, tree)


def sum_over_devices(tree: Any) -> Any:
    """Returns the `psum` of a tree. Small arrays are sent as one, since devices must meet for each array."""
    leaves, structure = jax.tree.flatten(tree)
    small, unravel = ravel_pytree({i: leaf for i, leaf in enumerate(leaves) if leaf.size < SMALL_ARRAY})
    sums = unravel(jax.lax.psum(small, AXIS))
    summed = [sums[i] if i in sums else jax.lax.psum(leaf, AXIS) for i, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, summed)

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
SMALL_ARRAY = 2**16  # numbers. Under this size, an array is worth copying to share one operation with others
_LEAST_TOKENS_PER_ROW = 8


class Placement:
    """Inputs are split along their first axis. All else is replicated, except large tables if they are sharded."""

    def __init__(self, config: TrainConfig, model: FieldModel) -> None:
        self._parallel = config.parallel
        self._micro_batch_tokens = config.micro_batch_tokens * model.micro_batch_scale
        self._mesh = jax.sharding.Mesh(sorted(jax.devices(), key=lambda device: device.process_index), AXIS)
        tables_divide = all(rows % self._mesh.size == 0 for rows in model.count_rows_by_table().values())
        self.shards_tables = config.shard_tables and tables_divide
        self._sharded_paths = list(model.get_table_paths().values()) if self.shards_tables else []

    def layout(self, rows: int, length: int) -> tuple[int, int, int]:
        """Returns the shape (devices, micro-batches, rows) that holds `rows` with histories of `length` events."""
        device_rows = -(-rows // self._mesh.size)
        micro_batches = 1
        if jax.default_backend() == "cpu":  # where a micro-batch should fit in a core's cache
            max_rows = max(self._micro_batch_tokens // max(length, _LEAST_TOKENS_PER_ROW), 1)
            micro_batches = -(-device_rows // max_rows)
        return self._mesh.size, micro_batches, -(-device_rows // micro_batches)

    def select_local(self, rows: np.ndarray) -> np.ndarray:
        """Returns the part of a layout that is for this process's devices."""
        return rows[[device.process_index == jax.process_index() for device in self._mesh.devices]]

    def put(self, inputs: Any) -> PackedInputs:
        """Sends this process's part of the inputs to its devices."""
        sharding = NamedSharding(self._mesh, P(AXIS))
        return jax.tree.map(lambda words: jax.make_array_from_process_local_data(sharding, words), pack(inputs))

    def sharding(self, path: str) -> NamedSharding:
        """Returns the sharding of the array at `path` in the parameters or in the training state."""
        is_sharded = any(table in path for table in self._sharded_paths)
        return NamedSharding(self._mesh, P(AXIS) if is_sharded else P())

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: self.sharding(format_path(path)), tree)

    @doing("Drawing the first weights")
    def initialise(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Computes the function's result where it belongs, so that no device holds the whole of a sharded table."""

        def compute_in_place(*arguments: Any) -> Any:
            result = function(*arguments)
            return jax.lax.with_sharding_constraint(result, self.shardings(result))

        return jax.jit(compute_in_place, compiler_options=compiling.options("once"))(*arguments)

    def from_host(self, tree: Any) -> Any:
        """Returns copies on the devices. A step overwrites its state, so no two arrays may share memory."""

        def place(array: Any, sharding: NamedSharding) -> jax.Array:
            if isinstance(array, jax.Array) and array.sharding == sharding:
                return array
            return jax.make_array_from_callback(array.shape, sharding, lambda shard: np.array(array[shard]))

        return jax.tree.map(place, tree, self.shardings(tree))

    def share(self, tree: Any) -> Any:
        """Returns the arrays on the devices, to be only read. A CPU's devices then need no copies of their own."""
        if jax.process_count() > 1:  # where `device_put` would gather every array, to check that all processes agree
            return self.from_host(tree)
        return jax.device_put(tree, self.shardings(tree))

    def lower_step(self, step: Callable[..., Any], state: Any, inputs: PackedInputs) -> jax.stages.Lowered:
        """Returns `step(state, inputs) -> (state, report)`, ready to compile. It overwrites its state."""
        return self.spread(step, state, updates_state=True).lower(state, inputs)

    @doing("Compiling the model for scoring")
    def compile_forward(self, function: Callable[..., Any], params: Any, inputs: PackedInputs) -> Any:
        """Compiles `function(params, inputs)`, whose result must be the same on all devices."""
        spread = self.spread(compiling.exact(function), params, updates_state=False)
        return spread.lower(params, inputs).compile(compiling.choose_spread_options("briefly"))

    def spread(self, function: Callable[..., Any], state: Any, updates_state: bool) -> Any:
        """Returns `function(state, inputs)` as a function of packed inputs, which every device runs on its share."""

        def run_on_device(state: Any, inputs: PackedInputs) -> Any:
            return function(state, unpack(inputs))

        donated = (0,) if updates_state else ()
        if self._parallel == "pmap":
            return jax.pmap(run_on_device, AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=donated)
        state_specs = jax.tree.map(lambda sharding: sharding.spec, self.shardings(state))
        mapped = jax.shard_map(
            run_on_device,
            mesh=self._mesh,
            in_specs=(state_specs, P(AXIS)),
            out_specs=(state_specs, P()) if updates_state else P(),
            check_vma=False,
        )
        return jax.jit(mapped, donate_argnums=donated)


def format_path(path: jax.tree_util.KeyPath) -> str:
    """Returns a leaf's path in a pytree as text, such as "encoder/read/query"."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def to_host(tree: Any) -> Any:
    """Returns the arrays as NumPy's, but for sharded tables. On a CPU, that copies nothing."""

    def convert(array: Any) -> Any:
        is_sharded = isinstance(array, jax.Array) and not array.is_fully_replicated
        return array if is_sharded else np.asarray(array)

    return jax.tree.map(convert, tree)


def sum_over_devices(tree: Any) -> Any:
    """Returns the `psum` of a tree. Small arrays are sent as one, since devices must meet for each array."""
    leaves, structure = jax.tree.flatten(tree)
    small = {index: leaf for index, leaf in enumerate(leaves) if leaf.size < SMALL_ARRAY}
    flat, unravel = ravel_pytree(small)
    small_sums = unravel(jax.lax.psum(flat, AXIS))
    sums = [small_sums[index] if index in small else jax.lax.psum(leaf, AXIS) for index, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, sums)

"""One step of training, as a function of the state and of one device's share of a batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, UInt32

from hetero_mmoe.config import TrainConfig
from hetero_mmoe.devices.placement import format_path, to_host
from hetero_mmoe.model.fields import FieldModel
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.training import packing
from hetero_mmoe.training.gradients import Objective, compute_gradients
from hetero_mmoe.training.optimizers import ClippedOptimizer, build_learning_rate_schedule, is_decayed, uses_adamw
from hetero_mmoe.training.random_keys import make_key
from hetero_mmoe.training.state import ParamTree, TrainState
from hetero_mmoe.training.tables import LargeTables


class Report(NamedTuple):
    task_losses: Float[Array, " tasks"]  # summed over the batch and divided by `batch_size`, before task weights
    auxiliary_losses: dict[str, Float[Array, ""]]  # that modules have sown, by name, as means over the batch's rows
    gradient_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]


@dataclass(frozen=True)
class Trainer:
    """Pure functions of a `TrainState`.

    Attributes:
        model: The ranker, or any other model of fields.
        objective: Runs the model on a micro-batch, and returns the loss.
        config: The optimizer, its learning-rate schedule and the size of a batch.
        total_steps: The length of that schedule.
        training_rows: Their number sets the weight of the large tables' L2 penalty.
        extra_params: The first values of parameters that the objective reads, and the model does not.
        rate_multiplier: Gives a factor for the learning rate of the parameter at a path. A warm start uses it to move
            trained parameters more slowly than new ones.
    """

    model: FieldModel
    objective: Objective
    config: TrainConfig
    total_steps: int
    training_rows: int
    extra_params: ParamTree = field(default_factory=dict)
    rate_multiplier: Callable[[str], float] = lambda path: 1.0

    def step(self, state: TrainState, examples_by_length_class: list[Any]) -> tuple[TrainState, Report]:
        """Updates the state from one batch, which has examples for each length class, in micro-batches."""
        config = self.config
        working = self.tables.gather(state, [examples.batch for examples in examples_by_length_class])
        losses, gradients, table_gradients = compute_gradients(
            self.model, self.objective, state.params, working, examples_by_length_class, config.batch_size
        )

        optimizer = ClippedOptimizer(config, state.total_steps)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.params, value=losses.total)
        updates = jax.tree.map_with_path(lambda path, x: self.rate_multiplier(format_path(path)) * x, updates)
        params = optax.apply_updates(state.params, updates)

        # EMA warm-up: the decay is lower in the first steps, so that the random initial weights soon leave the average.
        average_decay = jnp.minimum(config.average, state.step / (state.step + 9))
        eval_params = optimizer.read_eval_params(optimizer_state, params)
        average = optax.incremental_update(eval_params, state.average, 1 - average_decay)

        scheduled_rate = build_learning_rate_schedule(config, state.total_steps)(state.step)
        tables, clock = self.tables.update(state, working, table_gradients, scheduled_rate)

        state = TrainState(state.step + 1, state.total_steps, params, average, optimizer_state, tables, clock)
        learning_rate = scheduled_rate * config.learning_rate
        return state, Report(losses.tasks, losses.auxiliary, optax.tree.norm(gradients), learning_rate)

    def init_state(self, seed: UInt32[Array, ""], example: Any) -> TrainState:
        params, tables = self.tables.split_off(self.init_params(seed, example))
        if uses_adamw(self.config):  # it treats every number alike, so it cannot tell a packed tree from the model's
            params = packing.pack_params(params, lambda path: (self.rate_multiplier(path), is_decayed(path)))
        state = TrainState(
            step=jnp.int32(0),
            total_steps=jnp.int32(self.total_steps),
            params=params,
            average=params,
            optimizer_state=self.init_optimizer(params),
            tables=tables,
            clock=jnp.uint32(0),
        )
        return self.restart_tables(state)

    def init_params(self, seed: UInt32[Array, ""], example: Any) -> ParamTree:
        """They are float32 whatever type a layer asks for, since small updates would be rounded away in bfloat16."""
        params = self.model.init(make_key(seed), example)["params"] | self.extra_params
        return optax.tree.cast(params, jnp.float32)

    def init_optimizer(self, params: ParamTree) -> optax.OptState:
        return ClippedOptimizer(self.config, self.total_steps).init(params)

    def compute_state_shapes(self, example: Any) -> TrainState:
        """Returns a state to fill with stored arrays: it has shapes in their place, and this run's `total_steps`."""
        shapes = jax.eval_shape(self.init_state, np.uint32(0), example)
        return shapes._replace(total_steps=np.array(self.total_steps, np.int32))

    def restart_tables(self, state: TrainState) -> TrainState:
        return state._replace(tables=self.tables.restart(state))

    def read_averaged_params(self, state: TrainState) -> Params:
        """Returns what is validated and saved: the moving average, and the large tables. It is on the host."""
        average, tables = packing.unpack(to_host(self._read_weights(state)))
        return flatten_dict(average, sep="/") | flatten_dict(tables, sep="/")

    @functools.cached_property
    def tables(self) -> LargeTables:
        return LargeTables(self.model, self.config, self.training_rows, self.rate_multiplier)

    @functools.cached_property
    def _read_weights(self) -> Callable[[TrainState], Any]:
        return jax.jit(lambda state: (state.average, self.tables.read_weights(state)))

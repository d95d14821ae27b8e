"""The training state, and one step of it as a function of one device's share of a batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, UInt32

from hetero_mmoe.batch import Examples, Field
from hetero_mmoe.config import TrainConfig
from hetero_mmoe.data.id_tables import rate_and_l2
from hetero_mmoe.devices.placement import sum_over_devices
from hetero_mmoe.model.fields import FieldModel, Rows
from hetero_mmoe.saved_model import Params
from hetero_mmoe.training import offsets, optimizer, sparse, working_rows
from hetero_mmoe.training.losses import expert_correlation

_SMALL_GRADIENT = 0.05  # of one impression's loss


class State(NamedTuple):
    step: Int[Array, ""]
    clock: UInt32[Array, ""]  # in the ticks of `sparse`
    dense: Params
    average: Params
    moments: optax.OptState
    tables: dict[str, sparse.TableState]  # by path


class Report(NamedTuple):
    losses: Float[Array, " tasks"]  # summed over the batch and divided by `batch_size`, before task weights
    gradient_norm: Float[Array, ""]
    rate: Float[Array, ""]


@dataclass(frozen=True)
class Trainer:
    """Pure functions of a `State`. The schedule spans `total_steps`."""

    model: FieldModel
    config: TrainConfig
    total_steps: int
    training_rows: int
    loss: Callable[..., Array]
    shares: offsets.Shares = ()  # of the `training_only` features
    fresh: tuple[str, ...] = ("",)  # how the paths begin that learn at the full rate, and not at `config.warm_rate`

    @property
    def _fields(self) -> dict[str, Field]:
        """The large fields, by the paths of their tables."""
        return {self.model.large_tables()[field.name]: field for field in self.model.fields if field.is_large}

    @property
    def _keeps_tables(self) -> bool:
        return not all(field.restarts for field in self._fields.values())

    @property
    def _rate(self) -> optax.Schedule:
        return optimizer.schedule(self.config, self.total_steps)

    @property
    def _dense(self) -> optax.GradientTransformation:
        return optimizer.dense_optimizer(self.config, self._rate)

    def _rows(self, path: str) -> sparse.RowAdagrad:
        """Returns a table's optimizer. The pull is a prior, so its weight beside the mean loss falls as data grows."""
        rate, l2 = rate_and_l2(self._fields[path], self.config)
        rate *= self._share_of_rate(path)
        return sparse.RowAdagrad(rate, l2 / self.training_rows, (_SMALL_GRADIENT / self.config.batch_size) ** 2)

    def _share_of_rate(self, path: str) -> float:
        return 1.0 if path.startswith(self.fresh) or self.config.warm_rate is None else self.config.warm_rate

    def _clock(self, path: str, state: State) -> UInt32[Array, ""]:
        """A kept table follows the schedule, and one that restarts has a constant rate.

        The state's clock serves both kinds. Where a model has both, those that restart count steps instead.
        """
        counts_steps = self._keeps_tables and self._fields[path].restarts
        return state.step.astype(jnp.uint32) * sparse.TICKS if counts_steps else state.clock

    def initial(self, seed: UInt32[Array, ""], example: Any) -> State:
        key = jax.random.key(seed, impl="unsafe_rbg")  # it compiles twice as fast as the default
        dense = flatten_dict(self.model.init(key, example)["params"], sep="/")
        dense |= offsets.initial(self.shares, len(self.model.tasks))
        now, paths = jnp.uint32(0), self.model.large_tables().values()
        tables = {path: self._rows(path).new(dense.pop(path), now) for path in paths if path in dense}
        return self.restarted(State(jnp.int32(0), now, dense, dense, self._dense.init(dense), tables))

    def restarted(self, state: State) -> State:
        """Returns the state with its restarting tables at zero, or a rare id's row would meet its own labels again."""
        tables = {
            path: self._rows(path).new(jnp.zeros_like(table.weights), self._clock(path, state))
            for path, table in state.tables.items()
            if self._fields[path].restarts
        }
        return state._replace(tables=state.tables | tables)

    def resumable(self, state: State) -> State:
        """Returns a state that was put together elsewhere, with no row's sum of squares below that of a new row."""
        tables = {
            path: table._replace(squares=table.squares.clip(min=self._rows(path).initial_squares))
            for path, table in state.tables.items()
        }
        return state._replace(tables=tables)

    def parameters(self, state: State) -> Params:
        """Returns what is evaluated and saved: the averaged dense parameters, and the settled tables."""
        return state.average | {
            path: self._rows(path).settled(table, self._clock(path, state)).weights
            for path, table in state.tables.items()
        }

    def step(self, state: State, groups: list[Examples]) -> tuple[State, Report]:
        """Returns the state after one update from all `groups`. Their arrays have a leading axis of micro-batches."""
        paths = {name: path for name, path in self.model.large_tables().items() if path in state.tables}
        buckets = {
            path: [self.model.look_ups(name, examples.batch) for examples in groups] for name, path in paths.items()
        }
        sizes = {path: self.model.buckets()[name] for name, path in paths.items()}
        gathered = working_rows.gather(state.tables, buckets, sizes)
        working = {path: self._rows(path).settled(own.copy, self._clock(path, state)) for path, own in gathered.items()}

        weights = {path: table.weights for path, table in working.items()}
        totals = (jnp.zeros(len(self.model.tasks)), *optax.tree.zeros_like((state.dense, weights)))
        add = functools.partial(self._add_gradients, state.dense, weights)
        for i, examples in enumerate(groups):
            totals, _ = jax.lax.scan(
                add, totals, ({name: gathered[path].places[i] for name, path in paths.items()}, examples)
            )
        losses, gradient, row_gradient = sum_over_devices(totals)

        rate = self._rate(state.step) if self._keeps_tables else 1.0
        clock = state.clock + jnp.round(rate * sparse.TICKS).astype(jnp.uint32)
        later, tables = state._replace(step=state.step + 1, clock=clock), {}
        for path, own in gathered.items():
            ticks = self._clock(path, later) - self._clock(path, state)
            tables[path] = working_rows.scatter(own, self._rows(path).updated(working[path], row_gradient[path], ticks))
        updates, moments = self._dense.update(gradient, state.moments, state.dense)
        dense = {path: x + self._share_of_rate(path) * updates[path] for path, x in state.dense.items()}
        # A young average forgets faster, or the initial weights would linger in it.
        keep = jnp.minimum(self.config.average, state.step / (state.step + 9))
        average = optax.incremental_update(dense, state.average, 1 - keep)
        report = Report(losses, optax.tree.norm(gradient), self._rate(state.step) * self.config.learning_rate)
        return State(later.step, later.clock, dense, average, moments, tables), report

    def _add_gradients(
        self, dense: Params, tables: Params, totals: Any, micro_batch: tuple[Rows, Examples]
    ) -> tuple[Any, None]:
        """Returns `totals` with a micro-batch added, which is small enough to stay in a core's cache."""
        (losses, gradient, row_gradient), (places, examples) = totals, micro_batch
        paths = self.model.large_tables()
        rows = {name: {side: tables[paths[name]][at] for side, at in sides.items()} for name, sides in places.items()}
        (more, of_rows), new_losses = jax.grad(self._loss, (0, 1), has_aux=True)(dense, rows, examples)
        for name, sides in places.items():
            for side, at in sides.items():
                path = paths[name]
                row_gradient = row_gradient | {path: row_gradient[path].at[at].add(of_rows[name][side])}
        return (losses + new_losses, optax.tree.add(gradient, more), row_gradient), None

    def _loss(self, dense: Params, rows: Rows, examples: Examples) -> tuple[Float[Array, ""], Float[Array, " tasks"]]:
        """Returns the weighted loss, and that of each task. The divisor is a constant, so micro-batches add up."""
        batch, targets, seeds, levels = examples
        model: Any = self.model.bind({"params": unflatten_dict(dense, sep="/")}, mutable="intermediates")
        logits = model.predict(model.encode(batch, model.embed(batch, rows)), seeds).logits
        if levels is not None:
            logits += offsets.of_rows(dense, self.shares, levels)
        losses = self.loss(logits, targets, self.model.tasks).sum(axis=0) / self.config.batch_size
        weights = jnp.array([self.config.task_weights.get(task.name, 1.0) for task in self.model.tasks])
        total = losses @ weights
        if self.config.decorrelation:
            (outputs,), is_real = model.variables["intermediates"]["mixture"]["expert_outputs"], targets.weight > 0
            share = is_real.sum() / self.config.batch_size
            total += self.config.decorrelation * share * expert_correlation(outputs, is_real)
        return total, losses

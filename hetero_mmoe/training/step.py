"""The training state, and one step of it as a function of one device's share of a batch."""

import collections
import functools
import re
from collections.abc import Callable, Hashable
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
from hetero_mmoe.devices.packed_inputs import scan
from hetero_mmoe.devices.placement import SMALL_ARRAY, sum_over_devices
from hetero_mmoe.model.fields import FieldModel, Rows
from hetero_mmoe.model.together import FEWEST
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.training import offsets, optimizer, sparse, working_rows
from hetero_mmoe.training.bundles import Bundles
from hetero_mmoe.training.losses import expert_correlation
from hetero_mmoe.training.random_keys import key_of

_SMALL_GRADIENT = 0.05  # of one impression's loss
_NUMBERED = re.compile(r"(?:(?<=field_)|(?<=levels_)|(?<=tower_)|(?<=logit_))\d+")


class State(NamedTuple):
    step: Int[Array, ""]
    clock: UInt32[Array, ""]  # in the ticks of `sparse`
    dense: Params
    average: Params
    moments: optax.OptState
    tables: dict[str, sparse.TableState]  # by path
    bundles: Bundles = Bundles()  # on the devices. What is stored has an array for each path
    # In place of the trainer's, so that days of any length share one compiled step. It is not stored.
    total_steps: Int[Any, ""] | None = None

    def bundled(self, bundles: Bundles) -> "State":
        return self._each(bundles.joined)._replace(bundles=bundles)

    def by_path(self) -> "State":
        return self._each(self.bundles.split)._replace(bundles=Bundles(), total_steps=None)

    def _each(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> "State":
        def is_by_path(x: Any) -> bool:
            return isinstance(x, dict)

        return jax.tree.map(lambda x: change(x) if is_by_path(x) else x, self, is_leaf=is_by_path)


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

    @functools.cached_property
    def _fields(self) -> dict[str, Field]:
        """The large fields, by the paths of their tables."""
        paths = self.model.large_tables()
        return {paths[field.name]: field for field in self.model.fields if field.is_large}

    @property
    def _keeps_tables(self) -> bool:
        return not all(field.restarts for field in self._fields.values())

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
        params = flatten_dict(self.model.init(key_of(seed), example)["params"], sep="/")
        params |= offsets.initial(self.shares, len(self.model.tasks))
        now, dense = jnp.uint32(0), (bundles := self._bundles(params)).joined(params)
        tables = {path: self._rows(path).new(dense.pop(path), now) for path in self._fields if path in dense}
        moments = optimizer.dense_optimizer(self.config, optimizer.schedule(self.config, self.total_steps)).init(dense)
        return self.restarted(State(jnp.int32(0), now, dense, dense, moments, tables, bundles))

    def _bundles(self, params: Params) -> Bundles:
        """Bundles what has one rate and decay. The parameters of like fields or tasks lie as the model takes them."""
        families = {path: (_NUMBERED.sub("", path), x.shape[_is_table(path) :]) for path, x in params.items()}
        sizes, members = collections.Counter(families.values()), list[tuple[Hashable, str, tuple[int, ...]]]()
        for path in sorted(params, key=lambda path: [int(x) for x in _NUMBERED.findall(path)]):
            rule, shape = (self._share_of_rate(path), optimizer.is_decayed(path)), params[path].shape
            if field := self._fields.get(path):
                if field.kind == "id" and not (field.on_event or self.config.shard_tables):
                    members.append((("large", rule, field.restarts, shape[1]), path, shape[:1]))
            elif sizes[families[path]] >= FEWEST:
                members.append(((families[path], rule), path, shape[: _is_table(path)]))
            elif params[path].size < SMALL_ARRAY:
                members.append((rule, path, shape))
        return Bundles.of(members)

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
        """Returns what is evaluated and saved, in bundles: the averaged dense parameters, and the settled tables."""
        return state.average | {
            path: self._rows(path).settled(table, self._clock(path, state)).weights
            for path, table in state.tables.items()
        }

    def step(self, state: State, groups: list[Examples]) -> tuple[State, Report]:
        """Returns the state after one update from all `groups`. Their arrays have a leading axis of micro-batches."""
        names = {path: [self._fields[own].name for own in state.bundles.members(path)] for path in state.tables}
        buckets = {path: [self.model.look_ups(own, x.batch) for x in groups] for path, own in names.items()}
        sizes = {path: sum(map(self.model.buckets().__getitem__, own)) for path, own in names.items()}
        gathered = working_rows.gather(state.tables, buckets, sizes)
        working = {path: self._rows(path).settled(own.copy, self._clock(path, state)) for path, own in gathered.items()}

        weights = {path: table.weights for path, table in working.items()}
        totals = (jnp.zeros(len(self.model.tasks)), *optax.tree.zeros_like((state.dense, weights)))
        add = functools.partial(self._add_gradients, state, weights)
        for i, examples in enumerate(groups):
            places = jax.tree.map(lambda x: x.swapaxes(0, 1), {path: own.places[i] for path, own in gathered.items()})
            totals, _ = scan(add, totals, (places, examples))
        losses, gradient, row_gradient = sum_over_devices(totals)

        total_steps = self.total_steps if state.total_steps is None else state.total_steps
        schedule = optimizer.schedule(self.config, total_steps)
        rate = schedule(state.step) if self._keeps_tables else 1.0
        clock = state.clock + jnp.round(rate * sparse.TICKS).astype(jnp.uint32)
        later, tables = state._replace(step=state.step + 1, clock=clock), {}
        for path, own in gathered.items():
            ticks = self._clock(path, later) - self._clock(path, state)
            tables[path] = working_rows.scatter(own, self._rows(path).updated(working[path], row_gradient[path], ticks))
        updates, moments = optimizer.dense_optimizer(self.config, schedule).update(gradient, state.moments, state.dense)
        dense = {path: x + self._share_of_rate(path) * updates[path] for path, x in state.dense.items()}
        # A young average forgets faster, or the initial weights would linger in it.
        keep = jnp.minimum(self.config.average, state.step / (state.step + 9))
        average = optax.incremental_update(dense, state.average, 1 - keep)
        report = Report(losses, optax.tree.norm(gradient), schedule(state.step) * self.config.learning_rate)
        return later._replace(dense=dense, average=average, moments=moments, tables=tables), report

    def _add_gradients(
        self, state: State, tables: Params, totals: Any, micro_batch: tuple[Rows, Examples]
    ) -> tuple[Any, None]:
        """Returns `totals` with a micro-batch added, which is small enough to stay in a core's cache."""
        (losses, gradient, row_gradient), (places, examples) = totals, micro_batch

        def loss(dense: Params, stacked: Rows) -> Any:
            rows: Rows = collections.defaultdict(dict)
            for path, sides in stacked.items():
                for side, own in sides.items():
                    for member, x in zip(state.bundles.members(path), jnp.unstack(own), strict=True):
                        rows[self._fields[member].name][side] = x
            return self._loss(state.bundles.split(dense), rows, examples)

        rows = {path: {side: tables[path][at] for side, at in sides.items()} for path, sides in places.items()}
        (more, of_rows), new_losses = jax.grad(loss, (0, 1), has_aux=True)(state.dense, rows)
        for path, sides in places.items():
            for side, at in sides.items():
                row_gradient = row_gradient | {path: row_gradient[path].at[at].add(of_rows[path][side])}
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


def _is_table(path: str) -> bool:
    """Returns whether the array's number of rows differs from field to field."""
    return path.endswith("ids/table") or path.startswith("levels_")

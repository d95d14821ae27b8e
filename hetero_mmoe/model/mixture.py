"""Mixtures turn the experts' outputs into a logit for each task: Hetero-MMoE, and those that it is compared with."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hetero_mmoe.config import ModelConfig, NotEmpty, Range
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.model.experts import INITIAL_BIAS, Expert, Mlp
from hetero_mmoe.model.kinds import build
from hetero_mmoe.model.together import FEWEST_TO_VECTORISE, apply_vectorised
from hetero_mmoe.registry import register_mixture

Gating = Literal["mmoe", "one_gate", "shared_bottom"]
Mixed = tuple[Float[Array, "B tasks"], Float[Array, "B tasks E"] | None]
"""The logits. Then, for reports, each task's weight on each expert, or None."""
ByExpert = tuple[Float[Array, "B tasks E"], Float[Array, "B tasks E"]]
"""Each expert's logits. Then each task's weights on those, which add up to 1."""


class Mixture(nn.Module):
    """Maps F field vectors to a logit for each task. A subclass's own fields are config keys, `model.KIND.FIELD`.

    The methods below are building blocks for a compact `__call__`, which need not use them.

    Attributes:
        experts: Those of `model.experts`.
        tasks: The number of logits.
        width: The width that `run_experts` brings each expert's output to: `model.expert_width`. 0 leaves them alone.
        tower: The hidden layers of each of `run_towers`: `model.tower`.
        config: The model's other settings.
        field_names: Those of the candidate's fields, whose vectors come first. The others describe the history.
    """

    experts: tuple[Expert, ...]
    tasks: int
    width: int = 64
    tower: tuple[int, ...] = (32,)
    config: ModelConfig = dataclasses.field(default=ModelConfig(), kw_only=True)
    field_names: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    role: ClassVar = "mixture"
    shared_keys: ClassVar[tuple[str, ...]] = ()
    supplied: ClassVar[tuple[str, ...]] = (
        "experts",
        "tasks",
        "width",
        "tower",
        "field_names",
    )  # by the ranker: no keys
    table_choices: ClassVar[tuple[str, ...]] = ("shared",)  # the values of `model.tables` that it goes with
    ends_in_towers: ClassVar[bool] = False  # whether its logits are those of `run_towers`, so it has a bias for each

    def __call__(self, fields: Float[Array, "B F D"]) -> Mixed:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__`.")

    def predict_by_expert(
        self, gate_input: Float[Array, "B F D"], expert_inputs: Sequence[Float[Array, "B F D"]]
    ) -> ByExpert:
        """Takes the place of `__call__` with `model.own_losses`, if a class defines it.

        The inputs are the field vectors. In training, each has a dropout mask of its own.
        """
        raise NotImplementedError

    @classmethod
    def supports_own_losses(cls) -> bool:
        """An inherited `predict_by_expert` does not count if it would bypass a subclass's `__call__`."""
        nearest = next(base for base in cls.__mro__ if vars(base).keys() & {"__call__", "predict_by_expert"})
        return nearest is not Mixture and "predict_by_expert" in vars(nearest)

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        if config.tables not in cls.table_choices:
            raise InputError(f"model.tables={config.tables} does not go with model.mixture={config.mixture}. Use mmoe.")

    @nn.nowrap
    def select_fields(self, fields: Float[Array, "B F D"], names: Sequence[str]) -> Float[Array, "B K D"]:
        """Returns the vectors of the candidate's fields with these names, which a user may have typed."""
        what = f"A field that the mixture {self.config.mixture} reads"
        positions = [self.field_names.index(check_choice(what, name, self.field_names)) for name in names]
        return fields[:, jnp.array(positions)]

    @nn.nowrap
    def run_experts(self, fields: Float[Array, "B F D"] | Sequence[Float[Array, "B F _"]]) -> Float[Array, "B E width"]:
        """Returns norm(P_e expert_e(x)) for each expert. `fields` is one input for all, or a list with one for each.

        The projection P brings the experts to one width, and the norm to one scale. Without the norm, a gate follows
        the size of an expert's output instead of its merit. With a width of 0 there is neither.
        """
        inputs = fields if isinstance(fields, Sequence) else [fields] * len(self.experts)
        outputs = _project_experts(self.experts, inputs, self.width)
        self.sow("intermediates", "expert_outputs", outputs)  # for `train.decorrelation`, and for studies
        return outputs

    @nn.nowrap
    def run_towers(
        self, mixed: Float[Array, "B #tasks W"], terms: Float[Array, "B #tasks K"] | None = None
    ) -> Float[Array, "B tasks"]:
        """Returns each task's logit, from an MLP of its own. An input with one entry for all tasks is shared.

        `terms` bypass the MLP, as the wide part of a wide and deep model does. Each is added to the logit, times a
        learned factor that starts at 1. Those factors are weights of the last layer, which calibration scales.
        """
        rows = mixed.shape[0]
        terms = jnp.zeros((rows, 1, 0), mixed.dtype) if terms is None else terms
        inputs = jnp.broadcast_to(mixed, (rows, self.tasks, mixed.shape[2])).swapaxes(0, 1)[:, :, None]
        task_terms = jnp.broadcast_to(terms, (rows, self.tasks, terms.shape[2])).swapaxes(0, 1)

        initializer = functools.partial(_initialise_head, terms=terms.shape[2])
        towers = [Mlp(self.tower, name=f"tower_{task}") for task in range(self.tasks)]
        heads = [nn.Dense(1, kernel_init=initializer, name=f"logit_{task}") for task in range(self.tasks)]
        if self.tasks >= FEWEST_TO_VECTORISE:
            features = jnp.concatenate([apply_vectorised(towers, inputs), task_terms], axis=-1)
            return apply_vectorised(heads, features)[..., 0].T
        logits = []
        for task in range(self.tasks):
            logits.append(heads[task](jnp.concatenate([towers[task](inputs[task]), task_terms[task]], axis=-1)))
        return jnp.concatenate(logits, axis=-1)

    @nn.nowrap
    def run_towers_on_each(self, outputs: Float[Array, "B E W"]) -> Float[Array, "B tasks E"]:
        """Returns each task's logit for each expert's output. The experts share a task's tower."""
        rows, experts, width = outputs.shape
        as_rows = outputs.reshape(rows * experts, 1, width)
        return self.run_towers(as_rows).reshape(rows, experts, self.tasks).swapaxes(1, 2)


@register_mixture("mmoe")
class HeteroMMoE(Mixture):
    """logit_t = tower_t(sum_e softmax(gate_t(x))_e norm(P_e expert_e(x)))

    With `model.own_losses`, the ranker calls `predict_by_expert`, which has the same parameters, and mixes the logits:

        logit_t = sum_e softmax(gate_t(x))_e tower_t(norm(P_e expert_e(x)))

    It does not distil the mixture into each expert, or keep several members of a kind that share weights. Neither was
    better on every log, and members multiply the experts' cost.

    Attributes:
        experts: Any number and mix. Each gets a vector for every field.
        tasks: The number of logits.
        width: That of the projections P.
        tower: The hidden layers of each task's tower.
        gating: With "one_gate" the tasks share a gate, and with "shared_bottom" the experts count equally.
        own_tables: Whether each expert gets its own share of every vector's columns, and so of every table's.
            `model.tables=expert` switches it on.

    Example:
        >>> mixture = HeteroMMoE((Mlp(), Dcn(), Cin()), tasks=2)
        >>> (logits, gates), _ = mixture.init_with_output(jax.random.key(0), jnp.ones((4, 5, 8)))
        >>> logits.shape, gates.shape
        ((4, 2), (4, 2, 3))
    """

    gating: Gating = "mmoe"
    own_tables: bool = False
    supplied: ClassVar = (*Mixture.supplied, "gating", "own_tables")
    table_choices: ClassVar[tuple[str, ...]] = ("shared", "expert")
    ends_in_towers: ClassVar = True

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        """With tables for each task the ranker takes `Stem` in place of this class, which no subclass would want."""
        if config.tables != "task" or cls is not HeteroMMoE:
            super().check_config(config)

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Mixed:
        outputs = self.run_experts(self._select_columns([fields] * len(self.experts)))
        gates = self._compute_gates(fields)
        return self.run_towers(_mix(gates, outputs[:, None])), gates

    @nn.compact
    def predict_by_expert(
        self, gate_input: Float[Array, "B F D"], expert_inputs: Sequence[Float[Array, "B F D"]]
    ) -> ByExpert:
        outputs = self.run_experts(self._select_columns(expert_inputs))
        return self.run_towers_on_each(outputs), self._compute_gates(gate_input)

    @nn.nowrap
    def _select_columns(self, inputs: Sequence[Float[Array, "B F D"]]) -> Sequence[Float[Array, "B F _"]]:
        """Returns the columns that each expert reads of its input."""
        if not (self.own_tables or self.config.tables == "expert"):
            return inputs
        return [_split_columns(fields, len(inputs))[expert] for expert, fields in enumerate(inputs)]

    @nn.nowrap
    def _compute_gates(self, fields: Float[Array, "B F D"]) -> Float[Array, "B tasks E"]:
        experts = len(self.experts)
        if self.gating == "shared_bottom":
            gates = jnp.full((1, 1, experts), 1 / experts)
        else:
            gates = _softmax_gates(fields, self.tasks if self.gating == "mmoe" else 1, experts)
        return jnp.broadcast_to(gates, (fields.shape[0], self.tasks, experts))


@register_mixture("one_gate")
class OneGateMoE(HeteroMMoE):
    gating: Gating = "one_gate"


@register_mixture("shared_bottom")
class SharedBottom(HeteroMMoE):
    gating: Gating = "shared_bottom"


@register_mixture("concat")
class ConcatMixture(Mixture):
    """logit_t = tower_t([expert_1(x), ..., expert_E(x)])

    There is no gate, projection or norm. With no hidden layer in the towers, each expert adds a term to the logit,
    as in DCN-v2's parallel form and most other models of feature interactions.
    """

    ends_in_towers: ClassVar = True

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        reason = f"the mixture {config.mixture} takes its experts' outputs as they are"
        return dict.fromkeys(["model.expert_width", "train.decorrelation"], reason)

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Mixed:
        return self.run_towers(self.concatenate_experts(fields)), None

    @nn.nowrap
    def concatenate_experts(self, fields: Float[Array, "B F D"]) -> Float[Array, "B 1 features"]:
        """Returns the input of all tasks' towers."""
        return jnp.concatenate([expert(fields) for expert in self.experts], axis=-1)[:, None]


@register_mixture("stem")
class Stem(Mixture):
    """Shared and task-specific embeddings: each task has a share of every vector's columns, and one share is common.

    Each share has its own copy of the experts. A task's gate mixes all copies, but its loss trains only the
    common one and its own. The gate weights that come back are summed over the copies.
    """

    table_choices: ClassVar = ("shared", "task")
    ends_in_towers: ClassVar = True

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Mixed:
        shares = _split_columns(fields, self.tasks + 1)
        common = self.tasks  # the index of the common share
        outputs = [_run_copies(self.experts, share, self.width, f"share_{i}_") for i, share in enumerate(shares)]
        self.sow("intermediates", "expert_outputs", _join_experts(outputs))

        mixed = []
        gates = []
        for task in range(self.tasks):
            choices = [out if i in (task, common) else jax.lax.stop_gradient(out) for i, out in enumerate(outputs)]
            gate_input = jnp.concatenate([shares[task], shares[common]], axis=-1)
            gate = _softmax_gates(gate_input, 1, len(shares) * len(self.experts), f"task_{task}_")
            mixed.append(_mix(gate, jnp.concatenate(choices, axis=1)[:, None]))
            gates.append(gate.reshape(len(fields), len(shares), -1).sum(axis=1))
        return self.run_towers(jnp.concatenate(mixed, axis=1)), jnp.stack(gates, axis=1)


@register_mixture("ple")
class Ple(Mixture):
    """Progressive layered extraction: each task mixes the shared `experts` with experts of its own.

    Below the last level, a further gate mixes all experts into the input of the next level's shared ones.
    The gates that come back are the last level's: first the shared experts, then the task's own.

    Attributes:
        own: The kinds of expert that each task has to itself.
        levels: The number of levels, each with new copies of all experts.
    """

    own: Annotated[tuple[str, ...], NotEmpty] = ("mlp",)
    levels: Annotated[int, Range(1)] = 2
    ends_in_towers: ClassVar = True

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Mixed:
        task_experts = [build("expert", kind, self.config, parent=None) for kind in self.own]
        shared_input = fields
        task_inputs = [fields] * self.tasks
        for level in range(self.levels):
            shared_outputs = _run_copies(self.experts, shared_input, self.width, f"{level}_shared_")
            task_outputs = []
            gates = []
            mixed = []
            for task, task_input in enumerate(task_inputs):
                prefix = f"{level}_task_{task}_"
                task_outputs.append(_run_copies(task_experts, task_input, self.width, prefix))
                choices = _join_experts([shared_outputs, task_outputs[task]])
                gates.append(_softmax_gates(task_input, 1, choices.shape[1], prefix))
                mixed.append(_mix(gates[task], choices[:, None]))

            all_outputs = jnp.concatenate([shared_outputs, *task_outputs], axis=1)
            task_inputs = mixed
            if level + 1 < self.levels:
                shared_gate = _softmax_gates(shared_input, 1, all_outputs.shape[1], f"{level}_shared_")
                shared_input = _mix(shared_gate, all_outputs[:, None])
        self.sow("intermediates", "expert_outputs", all_outputs)
        return self.run_towers(jnp.concatenate(mixed, axis=1)), jnp.concatenate(gates, axis=1)


def _split_columns(fields: Float[Array, "B F D"], count: int) -> list[Float[Array, "B F _"]]:
    if fields.shape[-1] < count:
        raise InputError(f"model.tables needs a model.width of at least {count}, to give each of its sets a column.")
    return jnp.array_split(fields, count, axis=-1)


def _initialise_head(key: Array, shape: Sequence[int], dtype: Any, *, terms: int) -> Float[Array, "features 1"]:
    """Returns a last layer's weights: random ones for the tower's features, and then 1 for each of the `terms`."""
    of_tower = nn.linear.default_kernel_init(key, (shape[0] - terms, 1), dtype)
    return jnp.concatenate([of_tower, jnp.ones((terms, 1), dtype)])


def _join_experts(outputs: Sequence[Float[Array, "B _ _"]]) -> Float[Array, "B E W"]:
    """Returns several groups of experts' outputs as one. They can differ in width only if nothing projects them."""
    widths = sorted({output.shape[2] for output in outputs})
    if len(widths) > 1:
        raise InputError(
            f"With model.expert_width=0 the gates need experts of one width, and these have {widths[0]} and "
            f"{widths[-1]} features. Set model.expert_width, to 64 for example."
        )
    return jnp.concatenate(outputs, axis=1)


# The functions below make layers. Their parameters belong to the calling module, under names that start with `prefix`.


def _run_copies(
    experts: Sequence[Expert], fields: Float[Array, "B F D"], width: int, prefix: str
) -> Float[Array, "B E W"]:
    """Returns the projected outputs of new copies of the experts."""
    copies = [expert.copy(name=f"{prefix}expert_{i}") for i, expert in enumerate(experts)]
    return _project_experts(copies, [fields] * len(copies), width, prefix)


def _project_experts(
    experts: Sequence[Expert], inputs: Sequence[Float[Array, "B F _"]], width: int, prefix: str = ""
) -> Float[Array, "B E W"]:
    if not width:
        return _join_experts([expert(fields)[:, None] for expert, fields in zip(experts, inputs, strict=True)])
    outputs = []
    for i, (expert, fields) in enumerate(zip(experts, inputs, strict=True)):
        project = nn.Dense(width, dtype=fields.dtype, bias_init=INITIAL_BIAS, name=f"{prefix}project_{i}")
        norm = nn.LayerNorm(dtype=fields.dtype, name=f"{prefix}norm_{i}")
        outputs.append(norm(project(expert(fields))))
    return jnp.stack(outputs, axis=1)


def _softmax_gates(
    fields: Float[Array, "B F D"], gates: int, experts: int, prefix: str = ""
) -> Float[Array, "B gates E"]:
    """Returns the weights of `gates` linear gates, which start out uniform."""
    gate = nn.DenseGeneral((gates, experts), axis=(1, 2), kernel_init=nn.initializers.zeros, name=f"{prefix}gate")
    return nn.softmax(gate(fields))


def _mix(gates: Float[Array, "B gates E"], outputs: Float[Array, "B #gates E W"]) -> Float[Array, "B gates W"]:
    return (gates.astype(outputs.dtype)[..., None] * outputs).sum(axis=2)

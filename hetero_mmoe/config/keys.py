"""Every plain key, with its type, its range, its default and its meaning. docs/reference/config.md is made from them.

The keys of a kind, such as `model.dcn.rank`, are not here. They are the fields of its class: see registry.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from hetero_mmoe import registry
from hetero_mmoe.config.sections import NO_KEY, Section, SectionWithKinds, list_values, walk_keys
from hetero_mmoe.registry import Kind, Role
from hetero_mmoe.schema import NotEmpty, Range

UNLIMITED = -1  # as a history's length
LONGEST_WINDOW = 2**16
NO_ENCODER = "none"
CAUSAL_ATTENTION = ("mla", "mha")  # the kinds that the default encoder has. Any other is for `joint`

Combiner = Literal["sum", "concat", "weighted"]
Positive = Annotated[int, Range(1)]
Count = Annotated[int, Range(0)]
NonNegative = Annotated[float, Range(0)]
Seed = Annotated[int, Range(0, 2**32 - 1)]


@dataclass(frozen=True)
class SelectConfig(Section):
    k: Count = 0
    method: Literal["FCQ", "FCD", "FRQ", "MID", "MIQ", "RFCQ", "RFRQ", "RF"] = "FCQ"
    task: str = ""


@dataclass(frozen=True)
class DataConfig(Section):
    history_length: Annotated[int, Range(UNLIMITED)] = 64
    max_ids: Positive = 16
    exclude: tuple[str, ...] = ()
    select: SelectConfig = SelectConfig()


@dataclass(frozen=True)
class EmbeddingConfig(Section):
    buckets: Annotated[int, Range(0, 2**31 - 1)] = 0
    megabytes: Annotated[int, Range(1, 2**15)] = 256
    hashes: Annotated[int, Range(1, 16)] = 2
    combiner: Combiner = "sum"
    vocabulary: bool = False


@dataclass(frozen=True)
class ModelConfig(SectionWithKinds):
    roles = ("expert", "encoder", "attention", "mixture")

    width: Positive = 32
    exact_values: Annotated[int, Range(0, 4096)] = 256
    embedding: EmbeddingConfig = EmbeddingConfig()
    encoder: str = "streaming"
    attention: str = "mla"
    blocks: Count = 1
    heads: Positive = 2
    latents: Positive = 8
    window: Annotated[int, Range(1, LONGEST_WINDOW)] = 64
    shared_window: bool = True
    reads: Positive = 1
    kv_rank: Positive = 8
    ffn: Positive = 64
    match_flags: bool = True
    matching_start: bool = True
    target_product: bool = False
    null_slot: bool = True
    target_aware: bool = True
    recency: bool = True
    aggregates: bool = True
    item_counts: bool = True
    counted_values: Annotated[int, Range(0, 2**20)] = 0
    window_aggregates: bool = False
    fm: bool = True
    next_item_score: bool | None = None
    mixture: str = "mmoe"
    experts: Annotated[tuple[str, ...], NotEmpty] = ("mlp", "dcn", "cin")
    own_losses: bool = True
    tables: Literal["shared", "expert", "task"] = "shared"
    expert_width: Count = 64
    tower: tuple[Positive, ...] = (32,)
    dropout: Annotated[float, Range(0, 0.9)] = 0.15
    dtype: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        is_encoder_left_out = self.encoder == "streaming" and "encoder" not in self.named_arguments
        if is_encoder_left_out and self.attention not in CAUSAL_ATTENTION:
            vars(self)["encoder"] = "joint"

    def list_choices(self) -> Iterator[tuple[str, Role, str]]:
        for name in self.experts:
            yield "model.experts", "expert", name
        if self.encoder != NO_ENCODER:
            yield "model.encoder", "encoder", self.encoder
        yield "model.attention", "attention", self.attention
        yield "model.mixture", "mixture", self.mixture

    def list_kinds(self) -> list[Kind]:
        return super().list_kinds() + [self.find_kind("expert", name) for name in self.task_experts]

    @property
    def keeps_state(self) -> bool:
        """Whether the encoder summarises a timeline in a state, which serving can keep."""
        if self.encoder in ("joint", "streaming") and not self.users_kinds:
            return self.encoder == "streaming"  # known without the class, so that preparing data imports no JAX
        return self.encoder != NO_ENCODER and self.find_kind("encoder", self.encoder).cls.keeps_state

    @property
    def is_one_pass(self) -> bool:
        """Whether all of a user's rows read the same tokens, each through a window of `window` events."""
        if self.encoder == "streaming":
            return self.shared_window
        return self.keeps_state and self.find_kind("encoder", self.encoder).cls.is_one_pass

    @property
    def reads_history(self) -> bool:
        """Whether batches need timelines. The lifelong counts do not."""
        return self.encoder != NO_ENCODER or self.window_aggregates

    @property
    def task_experts(self) -> tuple[str, ...]:
        """The kinds of expert that each task has to itself. Only PLE has any."""
        if self.mixture != "ple":
            return ()
        return self.settings_of(self.find_kind("mixture", "ple")).get("own", ())

    @property
    def gated_experts(self) -> tuple[str, ...]:
        """The kinds of expert that a task's gate chooses from."""
        return self.experts + self.task_experts

    @property
    def has_one_expert(self) -> bool:
        """Whether a gate would have nothing to choose from. With tables for each task, every expert has copies."""
        return len(self.gated_experts) == 1 and self.tables != "task" and self.mixture != "stem"

    @property
    def has_own_losses(self) -> bool:
        """Whether each expert has a loss of its own. `own_losses` asks for that, and not every mixture can give it."""
        if not self.own_losses or self.has_one_expert or self.tables == "task":
            return False
        return self.find_kind("mixture", self.mixture).cls.supports_own_losses()

    @property
    def expert_names(self) -> list[str]:
        """The names of the gated experts in reports: `mlp 1`, `mlp 2`, `own cin`."""
        labels = [*self.experts, *(f"own {name}" for name in self.task_experts)]
        names = []
        for position, label in enumerate(labels):
            number = labels[: position + 1].count(label)
            names.append(f"{label} {number}" if labels.count(label) > 1 else label)
        return names


@dataclass(frozen=True)
class TrainConfig(SectionWithKinds):
    roles = ("loss", "optimizer")

    batch_size: Positive = 512
    epochs: Count = 0
    steps: Count = 0
    learning_rate: NonNegative = 3e-3
    warm_rate: NonNegative | None = None
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup: Annotated[float, Range(0, 0.9)] = 0.03
    weight_decay: NonNegative = 0.05
    clip_norm: NonNegative = 1.0
    average: Annotated[float, Range(0, 0.99999)] = 0.99
    table_learning_rate: NonNegative | None = None
    table_l2: NonNegative | None = None
    restart_tables: bool | None = None
    loss: str = "conditional"
    optimizer: str = "adamw"
    decorrelation: NonNegative = 0.0
    negatives: Positive = 1024
    id_dropout: bool = True
    task_weights: dict[str, NonNegative] = field(default_factory=dict, hash=False)  # each entry is a key
    eval_every: Count = 0
    patience: Count = 3
    temperature_scaling: bool = True
    checkpoint_every: Positive = 1000
    log_every: Positive = 20
    parallel: Literal["pmap", "mesh"] = "pmap"
    shard_tables: bool = False
    length_classes: Annotated[int, Range(1, 16)] = 3
    segment_rows: Positive = 32
    micro_batch_tokens: Positive = 2048

    def list_choices(self) -> Iterator[tuple[str, Role, str]]:
        yield "train.loss", "loss", self.loss
        yield "train.optimizer", "optimizer", self.optimizer


@dataclass(frozen=True)
class SimulatorConfig(Section):
    seed: Seed = 0
    users: Annotated[int, Range(10)] = 3000
    stores: Annotated[int, Range(20)] = 1500
    days: Annotated[int, Range(4)] = 56
    lasting_taste: bool = True
    recency: bool = True
    reordering: bool = True
    habit: bool = True
    crosses: bool = True
    task_correlation: bool = True
    temperament: bool = True
    offers: bool = False


@dataclass(frozen=True)
class Config(Section):
    """All the settings of a run. Two configs are equal if their values are, wherever those came from.

    Attributes:
        written: What the user gave to `resolve`, by dotted key.
        from_preset: What the preset sets. The user's keys win over these.
        inherited: The values that an earlier run or the data have put in place of the defaults.
        resolved: All values as `resolve` left them. One that differs now was changed by `dataclasses.replace`.
        imported_kinds: All that `imports` has registered, chosen or not.
    """

    seed: Seed = 0
    imports: tuple[str, ...] = ()
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    simulator: SimulatorConfig = SimulatorConfig()
    preset: str = ""
    written: dict[str, Any] = field(default_factory=dict, compare=False, repr=False, metadata=NO_KEY)
    from_preset: dict[str, Any] = field(default_factory=dict, compare=False, repr=False, metadata=NO_KEY)
    inherited: dict[str, Any] = field(default_factory=dict, compare=False, repr=False, metadata=NO_KEY)
    resolved: dict[str, Any] = field(default_factory=dict, compare=False, repr=False, metadata=NO_KEY)
    imported_kinds: registry.Kinds = field(default_factory=dict, compare=False, repr=False, metadata=NO_KEY)

    @property
    def given(self) -> dict[str, Any]:
        """The keys that the user gave, with their values: to `resolve`, to a constructor, or to `replace`."""
        values = list_values(self)
        resolved = self.resolved or DEFAULTS
        removed = resolved.keys() - values.keys()  # such as a task's weight
        given = {key: value for key, value in self.written.items() if key not in removed}
        for key, section, setting in walk_keys(self):
            if setting.name in section.named_arguments and key in DEFAULTS:
                given[key] = getattr(section, setting.name)
        for key, value in values.items():
            if key not in resolved or resolved[key] != value:
                given[key] = value
        return given

    @property
    def set_keys(self) -> set[str]:
        """The keys to which the user, a preset or an earlier run has given a value."""
        return {*self.given, *self.from_preset, *self.inherited}

    @property
    def events_before_a_row(self) -> int:
        """How far back a training pass starts. A row must train on as full a window as it is served with."""
        length = self.data.history_length
        if length > 0 and self.model.is_one_pass:
            return max(length, self.model.window)
        return length

    @property
    def sections_with_kinds(self) -> dict[str, ModelConfig | TrainConfig]:
        return {"model": self.model, "train": self.train}

    @property
    def users_kinds(self) -> registry.Kinds:
        return {(kind.role, kind.name): kind for kind in self.model.users_kinds + self.train.users_kinds}


TYPES: dict[str, Any] = {key: setting.type for key, _, setting in walk_keys(Config())}
DEFAULTS: dict[str, Any] = list_values(Config())

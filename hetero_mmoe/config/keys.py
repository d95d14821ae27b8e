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
    """The keys under `data.select`, which choose the ranker's features by mRMR.

    Attributes:
        k: The model gets only this many of the features, chosen by mRMR on the training rows. 0 gives it all of them.
        method: The mRMR method, which names a measure of relevance and one of redundancy.
        task: The task whose label the features are selected for. By default it is the first.
    """

    k: Count = 0
    method: Literal["FCQ", "FCD", "FRQ", "MID", "MIQ", "RFCQ", "RFRQ", "RF"] = "FCQ"
    task: str = ""


@dataclass(frozen=True)
class DataConfig(Section):
    """The keys under `data`, which say how much of the log the model reads.

    Attributes:
        history_length: How many of a user's latest events the encoder reads. The lifelong counts always cover all
            events. If it is not set, the `streaming` encoder takes it from the log or from `model.window`. For that
            encoder, -1 is no limit.
        max_ids: How many ids are used from a cell of an `ids` feature. Requests pad every such cell to this length, so
            a limit in the hundreds slows them.
        exclude: Features that the model does not get. Input files must still have their columns.
    """

    history_length: Annotated[int, Range(UNLIMITED)] = 64
    max_ids: Positive = 16
    exclude: tuple[str, ...] = ()
    select: SelectConfig = SelectConfig()


@dataclass(frozen=True)
class EmbeddingConfig(Section):
    """The keys under `model.embedding`, for the large embedding tables: those of fields with over 256 ids.

    Attributes:
        buckets: The number of rows in each large table. With 0, it follows the field's number of ids.
        megabytes: The memory budget for the weights of all large tables. Setting `buckets` lifts it.
        hashes: The number of hash functions, each of which picks one row for an id.
        combiner: How an id's rows are combined into its embedding.
        vocabulary: Gives each of the most frequent training ids a row of its own, in place of hashing. All other ids
            share one row.
    """

    buckets: Annotated[int, Range(0, 2**31 - 1)] = 0
    megabytes: Annotated[int, Range(1, 2**15)] = 256
    hashes: Annotated[int, Range(1, 16)] = 2
    combiner: Combiner = "sum"
    vocabulary: bool = False


@dataclass(frozen=True)
class ModelConfig(SectionWithKinds):
    """The keys under `model`.

    Attributes:
        width: The dimension of every field embedding and token.
        exact_values: The most values of a numeric feature that get an embedding each, beside its piecewise-linear
            encoding. 0 turns this off.
        encoder: The sequence encoder. `streaming` encodes a history once for all candidates, `joint` is Uber's
            target-aware transformer, and `none` leaves the encoder out.
        attention: The attention in the encoder's blocks: latent (`mla`) or full (`mha`). Any other kind makes `joint`
            the default encoder.
        blocks: The number of transformer blocks before the candidate attends to the events.
        heads: The number of attention heads, which must divide `width`.
        latents: The number of learned latents in `mla`. If it is not set, `streaming` uses 4.
        window: How many of the latest events the candidate attends to, with an encoder that keeps a user state. If it
            is not set, `streaming` chooses it from the log.
        shared_window: Whether a user's rows share one pass over their events. Models from before workdir format 5 have
            false, which gives each row its own copy of the window and is slower.
        reads: For a `next_item` task, the number of attention layers that turn the window into the user vector.
        kv_rank: The rank of the keys and values in `mha_lowrank`.
        ffn: The hidden width of each block's feed-forward network.
        match_flags: Tells attention, for each event and field, whether the event has the candidate's value.
        matching_start: Initialises `joint` so that the candidate attends to events with equal ids from the first step.
        target_product: With `joint`, the experts also get the element-wise product of the candidate and its attention
            output.
        null_slot: Adds a learned logit to the softmax's denominator, so that attention's output reflects the number of
            events.
        target_aware: Whether the encoder sees the candidate. False also drops the match flags.
        recency: Whether the encoder sees the events' positions and ages. Causal attention follows their order either
            way.
        aggregates: Adds the lifelong counts as features: how often and how recently the user has met the candidate's
            values.
        item_counts: Adds the item counts as features, where the log allows them: the item's recent activity among all
            users.
        counted_values: How many distinct values of a field a user state keeps counts for. With 0, the log decides.
        window_aggregates: Adds counts and rates over only those events that the encoder reads, as a baseline.
        fm: Adds a factorisation-machine term over the large id fields to each logit.
        next_item_score: Whether a next-item model is trained first, and its scores given to the ranker. `auto` does so
            if 100,000 events precede all impressions.
        mixture: How the experts are combined for each task. `mmoe` has a gate for each task, `one_gate` one for all,
            and `shared_bottom` none. `concat` gives the towers all experts' outputs side by side.
        experts: The kinds of expert, in any number and mix.
        own_losses: Trains each expert with its own loss, as in an ensemble. The gates then mix the experts' logits.
        tables: Whether the embeddings are shared, or each expert or each task gets its own slice of their dimensions.
        expert_width: The width that each expert's output is projected to before it is normalised. 0 leaves out both
            steps, and the experts must then have equal widths.
        tower: The widths of the hidden layers in each task's tower.
        dropout: The dropout rate on the inputs of the experts and gates.
        dtype: The precision of the encoder and the experts. Parameters and logits stay in float32.
    """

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
    """The keys under `train`.

    Attributes:
        batch_size: The number of impressions in a step, over all devices.
        epochs: The number of epochs. 0 means 4, or more if that is needed to reach 1,000 steps.
        steps: A limit on the number of steps. 0 is no limit.
        learning_rate: The peak learning rate of the dense weights. If it is not set, a ranker's falls towards 0.001
            where an epoch has over 1,200 steps, or the dense layers would drift away from the embeddings of rare ids
            that came early in the epoch.
        warm_rate: In a warm start, the factor on the learning rates of the inherited weights. `auto` is 0.3 divided by
            the number of epochs.
        schedule: The learning-rate schedule, which spans the whole run.
        warmup: The fraction of the run over which the learning rate rises to its peak.
        weight_decay: The optimizer's decoupled weight decay.
        clip_norm: The norm that the dense gradient is clipped to. 0 turns clipping off.
        average: The decay of the dense weights' exponential moving average, which is the model that is evaluated and
            saved. 0 turns averaging off.
        table_learning_rate: Adagrad's learning rate for the large embedding tables. `auto` decides for each field.
        table_l2: The L2 penalty on the rows of the large tables. `auto` decides for each field.
        restart_tables: Whether the large tables are reset at the start of each epoch, so that rare ids do not overfit.
            `auto` decides for each field.
        loss: `conditional` trains a task that is `given` another only where that one is positive. `esmm` trains it on
            all rows, through the product of their probabilities. `listwise` adds a softmax over each request to
            `conditional`.
        optimizer: The optimizer of the dense weights.
        decorrelation: The weight of a penalty on the correlation between the experts' outputs.
        negatives: For a `next_item` task, the number of sampled negatives, which all targets of a step share.
        id_dropout: For a `next_item` task, randomly hides rare items' ids in training, so that the model learns to
            score new items.
        task_weights: The weight of that task's loss, which is 1 unless it is set.
        eval_every: The number of steps between validations. 0 validates after each epoch, but at least 50 steps apart.
        patience: Training stops after this many validations without improvement. 0 turns early stopping off.
        temperature_scaling: Whether an overconfident binary task's logits are scaled down before each validation.
        checkpoint_every: The number of steps between checkpoints. Each validation saves one too.
        log_every: The number of steps between log records.
        parallel: How a step is spread over devices. Only `mesh` can span processes and hosts.
        shard_tables: With `mesh`, splits the rows of each large table evenly over the devices.
        length_classes: The most length buckets that histories are padded to. 1 pads all of them to the longest.
        segment_rows: The most impressions of one user that share a pass over the history. If it is not set, an encoder
            with no state chooses it from the mean history length.
        micro_batch_tokens: The number of events that a CPU core processes at a time, or four times as many for a
            next-item model with a state. It affects speed and memory. It affects the result only with `decorrelation`,
            or with a module of yours that uses the `dropout` random key or sows a scalar loss.
    """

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
    task_weights: dict[str, NonNegative] = field(default_factory=dict, hash=False)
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
    """The keys under `simulator`: the size of the simulated log, and a switch for each effect in it.

    Attributes:
        seed: The seed of the log. It is separate from the run's, so that runs with different seeds share their data.
        users: The number of users.
        stores: The number of stores.
        days: The number of days. Impressions are logged in the second half.
        lasting_taste: Each user has a taste vector, which drifts slowly.
        recency: Users favour the cuisine that they last clicked, unless they also last ordered it.
        reordering: Users favour the stores of their last eight orders.
        habit: Each user favours a cuisine on one day of the week, which only a long history shows.
        crosses: Plan, price and meal have a three-way interaction.
        task_correlation: What makes a click likely makes an order likely too.
        temperament: Users differ in their base rates of clicking and ordering.
        offers: Stores run temporary offers, which only all users' recent activity reveals.
    """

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
        seed: The seed of the initial weights, the order of batches and the dropout.
        imports: Python files or modules that register classes of your own.
        preset: The name of a published model, which sets other keys. Those that you set win. `none` is no preset.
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

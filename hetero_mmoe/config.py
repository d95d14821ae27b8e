"""Every setting, with its default and its range. docs/configuration.md says what each one does.

Users edit a ConfigDict. `resolve` checks it and freezes it into these dataclasses, which are all
that the rest of the package sees.
"""

import dataclasses
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ml_collections import ConfigDict

from hetero_mmoe import imports, registry
from hetero_mmoe.errors import InputError, check_choice, suggest

__all__ = ["Config", "ModelConfig", "default_config", "resolve"]

BUILT_IN: dict[registry.Role, tuple[str, ...]] = {  # named here too, so that checking a config needs no JAX
    "expert": ("mlp", "dcn", "cin"),
    "encoder": ("joint", "streaming", "din", "mean", "none"),
    "attention": ("mla", "mha", "mha_lowrank"),
    "mixture": ("mmoe", "one_gate", "shared_bottom", "ple"),
    "loss": ("conditional", "esmm", "listwise"),
    "optimizer": ("adamw", "muon"),
}
Combiner = Literal["sum", "concat", "weighted"]
UNLIMITED = -1  # as a history's length
_ONE_LEVEL = ("mmoe", "one_gate", "shared_bottom")
_OPTIONAL = (bool | None, int | None, float | None)


class Unset:
    """Marks a default that the data may replace. It acts as its number or text, and any that the user sets is plain."""


class _UnsetInt(Unset, int): ...


class _UnsetFloat(Unset, float): ...


class _UnsetStr(Unset, str): ...


def _within(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class SelectConfig:
    k: int = _within(0, 0)
    method: Literal["FCQ", "FCD", "FRQ", "MID", "MIQ", "RFCQ", "RFRQ", "RF"] = "FCQ"
    task: str = ""


@dataclass(frozen=True)
class DataConfig:
    history_length: int = _within(_UnsetInt(64), UNLIMITED)
    max_ids: int = _within(16, 1)
    exclude: tuple[str, ...] = ()
    select: SelectConfig = SelectConfig()


@dataclass(frozen=True)
class EmbeddingConfig:
    buckets: int = _within(0, 0, 2**31 - 1)
    megabytes: int = _within(256, 1, 2**15)
    hashes: int = _within(2, 1, 16)
    combiner: Combiner = "sum"
    vocabulary: bool = _UnsetInt(False)  # type: ignore[assignment]


@dataclass(frozen=True)
class MlpConfig:
    hidden: tuple[int, ...] = _within((128,), 1)


@dataclass(frozen=True)
class DcnConfig:
    layers: int = _within(2, 1)
    rank: int = _within(32, 0)


@dataclass(frozen=True)
class CinConfig:
    maps: tuple[int, ...] = _within((8, 8), 1)


@dataclass(frozen=True)
class PleConfig:
    own: tuple[str, ...] = ("mlp",)
    levels: int = _within(2, 1)


@dataclass(frozen=True)
class ModelConfig:
    width: int = _within(_UnsetInt(32), 1)
    exact_values: int = _within(_UnsetInt(256), 0, 4096)
    embedding: EmbeddingConfig = EmbeddingConfig()
    encoder: str = _UnsetStr("joint")
    attention: str = "mla"
    blocks: int = _within(1, 0)
    heads: int = _within(2, 1)
    latents: int = _within(_UnsetInt(8), 1)
    window: int = _within(_UnsetInt(64), 1)
    reads: int = _within(_UnsetInt(1), 1)
    kv_rank: int = _within(8, 1)
    ffn: int = _within(_UnsetInt(64), 1)
    match_flags: bool = True
    null_slot: bool = True
    target_aware: bool = True
    recency: bool = True
    aggregates: bool = True
    counted_values: int = _within(0, 0, 2**20)
    window_aggregates: bool = False
    fm: bool = True
    next_item_score: bool | None = None
    mixture: str = "mmoe"
    experts: tuple[str, ...] = ("mlp", "dcn", "cin")
    tables: Literal["shared", "expert", "task"] = "shared"
    expert_width: int = _within(64, 2)
    mlp: MlpConfig = MlpConfig()
    dcn: DcnConfig = DcnConfig()
    cin: CinConfig = CinConfig()
    ple: PleConfig = PleConfig()
    tower: tuple[int, ...] = _within((32,), 1)
    dropout: float = _within(_UnsetFloat(0.15), 0, 0.9)
    dtype: Literal["float32", "bfloat16"] = "float32"
    outside: tuple[registry.Kind, ...] = ()  # no key: the user's own kinds among those above, with their settings

    @property
    def keeps_state(self) -> bool:
        """Whether the encoder sums up a timeline in a memory, which serving can keep."""
        own = [kind.cls.keeps_state for kind in self.outside if kind.role == "encoder"]
        return own[0] if own else self.encoder == "streaming"

    @property
    def reads_history(self) -> bool:
        """Whether batches need timelines. The lifelong counts do not."""
        return self.encoder != "none" or self.window_aggregates

    @property
    def gated_experts(self) -> tuple[str, ...]:
        """The kinds of expert that a task's gate chooses from."""
        return self.experts + (self.ple.own if self.mixture == "ple" else ())

    @property
    def expert_names(self) -> list[str]:
        """The names of the gated experts in reports: `mlp 1`, `mlp 2`, `own cin`."""
        kinds = [*self.experts, *(f"own {kind}" for kind in self.gated_experts[len(self.experts) :])]
        return [f"{k} {kinds[: i + 1].count(k)}" if kinds.count(k) > 1 else k for i, k in enumerate(kinds)]


@dataclass(frozen=True)
class TrainConfig:
    batch_size: int = _within(_UnsetInt(512), 1)
    epochs: int = _within(0, 0)
    steps: int = _within(0, 0)
    learning_rate: float = _within(_UnsetFloat(3e-3), 0)
    warm_rate: float | None = _within(None, 0)
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup: float = _within(0.03, 0, 0.9)
    weight_decay: float = _within(0.05, 0)
    clip_norm: float = _within(1.0, 0)
    average: float = _within(0.99, 0, 0.99999)
    table_learning_rate: float | None = _within(None, 0)
    table_l2: float | None = _within(None, 0)
    restart_tables: bool | None = None
    loss: str = "conditional"
    optimizer: str = "adamw"
    decorrelation: float = _within(0.0, 0)
    negatives: int = _within(1024, 1)
    task_weights: dict[str, float] = field(default_factory=dict, metadata={"range": (0, math.inf)})
    eval_every: int = _within(0, 0)
    patience: int = _within(3, 0)
    checkpoint_every: int = _within(1000, 1)
    log_every: int = _within(20, 1)
    parallel: Literal["pmap", "mesh"] = "pmap"
    shard_tables: bool = False
    length_classes: int = _within(3, 1, 16)
    segment_rows: int = _within(32, 1)
    micro_batch_tokens: int = _within(2048, 1)
    outside: tuple[registry.Kind, ...] = ()  # no key: the user's own loss and optimizer


@dataclass(frozen=True)
class SimulatorConfig:
    seed: int = _within(0, 0, 2**32 - 1)
    users: int = _within(3000, 10)
    stores: int = _within(1500, 20)
    days: int = _within(56, 4)
    lasting_taste: bool = True
    recency: bool = True
    reordering: bool = True
    habit: bool = True
    crosses: bool = True
    task_correlation: bool = True
    temperament: bool = True


@dataclass(frozen=True)
class Config:
    seed: int = _within(0, 0, 2**32 - 1)
    imports: tuple[str, ...] = ()
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = field(default_factory=TrainConfig)
    simulator: SimulatorConfig = SimulatorConfig()


def default_config() -> ConfigDict:
    """The defaults, for a config file to edit. Mistakes in it are reported by `resolve`."""
    return ConfigDict(as_dict(Config()), type_safe=False)


def as_dict(config: Config) -> dict[str, Any]:
    """Every key and its value, nested. `resolve` turns that into the same config."""
    content = dataclasses.asdict(_with_kinds(config, ()))
    del content["model"]["outside"], content["train"]["outside"]
    for kind in config.model.outside + config.train.outside:
        if kind.settings:
            content[_section_of(kind)][kind.name] = dict(kind.settings)
    return content


def _section_of(kind: registry.Kind) -> str:
    return "train" if kind.role in registry.TRAINING_ROLES else "model"


def _with_kinds(config: Config, kinds: tuple[registry.Kind, ...]) -> Config:
    model = dataclasses.replace(config.model, outside=tuple(x for x in kinds if _section_of(x) == "model"))
    train = dataclasses.replace(config.train, outside=tuple(x for x in kinds if _section_of(x) == "train"))
    return dataclasses.replace(config, model=model, train=train)


def resolve(settings: ConfigDict | Mapping[str, Any], kinds: registry.Kinds | None = None) -> Config:
    """Checks `settings`, nested or with dotted keys, and fills in the defaults for those left out.

    A value may be given as the text of a flag: `1e3` for an integer, `mlp,cin` for a tuple. The files of `imports`
    are run, unless the `kinds` that they register are given.
    """
    given = flatten(settings)
    config = built_in_part(given)
    if kinds is None:
        kinds = {key: kind for location in config.imports for key, kind in imports.load(location).items()}
    kinds = {
        key: kind for key, kind in registry.registered().items() if kind.code or key[1] not in BUILT_IN[key[0]]
    } | kinds
    known = [*flatten(as_dict(config)), *(key for kind in kinds.values() for key in _keys_of(kind))]
    used = _used_kinds(config, kinds)
    settled = {key: _with_settings(kind, given, key in used) for key, kind in kinds.items()}
    outside = tuple(settled[key] for key in used if key in settled)
    config = _with_kinds(config, outside)
    if given:
        key = next(iter(given))
        elsewhere = [name for name in known if key.rpartition(".")[2] in _short_names(name)]
        hint = f"Did you mean {elsewhere[0]!r}?" if len(elsewhere) == 1 else suggest(key, elsewhere or known)
        raise InputError(f"There is no config key {key!r}. {hint}")
    _check_together(config.model)
    if config.data.history_length == UNLIMITED and not config.model.keeps_state and config.model.reads_history:
        raise InputError(f"data.history_length={UNLIMITED}, which is no limit, needs model.encoder=streaming.")
    if config.train.shard_tables and config.train.parallel != "mesh":
        raise InputError("train.shard_tables needs train.parallel=mesh.")
    return config


def filled(config: Config, choices: Mapping[str, Any]) -> Config:
    """Returns the config with those of `choices`, by dotted key, for which the user has set no value."""
    given = flatten(as_dict(config))
    automatic = [key for key in ("train.epochs", "train.eval_every") if not given[key]]
    given |= {key: x for key, x in choices.items() if isinstance(given[key], Unset | None) or key in automatic}
    found = built_in_part(given)
    _check_together(found.model)
    return _with_kinds(found, config.model.outside + config.train.outside)


def built_in_part(given: dict[str, Any]) -> Config:
    """The config without the user's own kinds. It takes its dotted keys out of `given`, and leaves theirs."""
    return _build(Config, given, prefix="")


def _used_kinds(config: Config, kinds: registry.Kinds) -> list[tuple[registry.Role, str]]:
    model = config.model
    chosen: dict[str, tuple[registry.Role, tuple[str, ...]]] = {
        "model.experts": ("expert", model.experts),
        "model.ple.own": ("expert", model.gated_experts[len(model.experts) :]),
        "model.encoder": ("encoder", (model.encoder,)),
        "model.attention": ("attention", (model.attention,)),
        "model.mixture": ("mixture", (model.mixture,)),
        "train.loss": ("loss", (config.train.loss,)),
        "train.optimizer": ("optimizer", (config.train.optimizer,)),
    }
    for key, (role, names) in chosen.items():
        known = [*BUILT_IN[role], *(name for own, name in kinds if own == role)]
        if unknown := [name for name in names if name not in known]:
            raise InputError(
                f"Config key {key} names {unknown[0]!r}, which is no kind of {role}. {suggest(unknown[0], known)} "
                "For one of your own, name its file in `imports`."
            )
    return list(dict.fromkeys((role, name) for role, names in chosen.values() for name in names))


def _keys_of(kind: registry.Kind) -> dict[str, tuple[Any, dataclasses.Field]]:
    """The config keys of a user's kind: those of its fields that a flag can spell, with their types."""
    if hasattr(ModelConfig if _section_of(kind) == "model" else TrainConfig, kind.name):  # `model.KIND` is taken
        return {}
    return {f"{_section_of(kind)}.{kind.name}.{name}": own for name, own in kind.fields.items() if _is_plain(own[0])}


def _is_plain(kind: Any) -> bool:
    if typing.get_origin(kind) is tuple:
        return typing.get_args(kind)[1:] == (...,) and _is_plain(typing.get_args(kind)[0])
    return kind in (bool, int, float, str, *_OPTIONAL) or typing.get_origin(kind) is Literal


def _with_settings(kind: registry.Kind, given: dict[str, Any], is_used: bool) -> registry.Kind:
    """The kind with a value for each of its keys, which are taken out of `given`."""
    settings = []
    for key, (type_, setting) in _keys_of(kind).items():
        if (value := given.pop(key, setting.default)) is not dataclasses.MISSING:
            settings.append((setting.name, _convert(key, value, type_, setting.metadata.get("range"))))
        elif is_used and setting.default_factory is dataclasses.MISSING:
            raise InputError(f"Config key {key} needs a value, since {kind.cls.__name__} gives it no default.")
    return dataclasses.replace(kind, settings=tuple(settings))


def _short_names(key: str) -> tuple[str, str]:
    """train.learning_rate -> learning_rate, lr"""
    name = key.rpartition(".")[2]
    return name, "".join(word[0] for word in name.split("_") if word)


def flatten(nested: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} -> {"a.b": 1}"""
    flat = {}
    for key, value in nested.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _build(section: Any, given: dict[str, Any], prefix: str) -> Any:
    """Builds one dataclass, taking the keys that it uses out of `given`."""
    values = {}
    for setting in (setting for setting in dataclasses.fields(section) if setting.name != "outside"):
        key, limits = prefix + setting.name, setting.metadata.get("range")
        if dataclasses.is_dataclass(setting.type):
            values[setting.name] = _build(setting.type, given, f"{key}.")
        elif typing.get_origin(setting.type) is dict:
            entries = [name for name in given if name.startswith(f"{key}.")]
            values[setting.name] = {
                name.removeprefix(f"{key}."): _convert(name, given.pop(name), float, limits) for name in entries
            }
            if key in given:
                raise InputError(f"Set config key {key} one entry at a time: --config.{key}.NAME=VALUE.")
        elif key in given:
            values[setting.name] = _convert(key, given.pop(key), setting.type, limits)
    return section(**values)


def _convert(key: str, value: Any, kind: Any, limits: tuple[float, float] | None) -> Any:
    def refuse(problem: str) -> InputError:
        return InputError(f"Config key {key} cannot be {value!r}. {problem}")

    if isinstance(value, Unset):
        return value
    if typing.get_origin(kind) is tuple:
        if isinstance(value, str):
            value = [part.strip(" '\"") for part in value.strip("()[] ").split(",") if part.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(key, item, typing.get_args(kind)[0], limits) for item in items)
    if typing.get_origin(kind) is Literal:
        return check_choice(f"Config key {key}", value, typing.get_args(kind))
    if kind in _OPTIONAL and str(value).lower() in ("auto", "none"):
        return None
    kind = int if kind == int | None else kind
    if kind in (bool, bool | None):
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise refuse("It must be true or false." if kind is bool else "It must be true, false or auto.")
        return str(value).lower() in ("true", "1")
    if kind is str:
        return str(value)
    try:
        number = float(str(value))
    except ValueError:
        raise refuse("It must be a number.") from None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise refuse(f"It must be a {'whole' if kind is int else 'finite'} number.")
    low, high = limits or (-math.inf, math.inf)
    if not low <= number <= high:
        raise refuse(f"It must be at least {low}" + (f" and at most {high}." if high < math.inf else "."))
    return int(number) if kind is int else number


def _check_together(model: ModelConfig) -> None:
    divisors = {"model.heads": model.heads}
    if model.embedding.combiner == "concat":
        divisors["model.embedding.hashes"] = model.embedding.hashes
    for key, divisor in divisors.items():
        if model.width % divisor:
            raise InputError(f"model.width ({model.width}) must be a multiple of {key} ({divisor}).")
    if model.encoder == "streaming" and model.attention != "mla":
        raise InputError("model.encoder=streaming needs model.attention=mla: only latents make a state of fixed size.")
    if model.encoder == "streaming" and not model.blocks:
        raise InputError("model.encoder=streaming needs model.blocks of at least 1.")
    if model.encoder == "streaming" and not model.recency:
        raise InputError("model.encoder=streaming needs model.recency: its latents fade with time.")
    if model.tables != "shared" and model.mixture not in (("mmoe",) if model.tables == "task" else _ONE_LEVEL):
        raise InputError(f"model.tables={model.tables} does not go with model.mixture={model.mixture}. Use mmoe.")
    lists = {"model.experts": model.experts, "model.cin.maps": model.cin.maps, "model.ple.own": model.ple.own}
    for key, items in lists.items():
        if not items:
            raise InputError(f"Config key {key} needs at least one item.")

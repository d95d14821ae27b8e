"""Checks the keys that the user gave, and makes a `Config` of them.

A key takes the first value that it finds: the user's, the preset's, that of an earlier run, or its default. Plain keys
are checked first, so that a mistake in one is reported without waiting for JAX, which the kinds' classes import.
"""

import dataclasses
import difflib
import typing
from collections.abc import Collection, Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

from ml_collections import ConfigDict

from hetero_mmoe import imports, registry
from hetero_mmoe.config.editable import flatten
from hetero_mmoe.config.keys import DEFAULTS, NO_ENCODER, TYPES, UNLIMITED, Config
from hetero_mmoe.config.presets import PRESETS
from hetero_mmoe.config.sections import SectionWithKinds, list_values, replace_values
from hetero_mmoe.errors import InputError, check_choice, suggest
from hetero_mmoe.registry import Key, Kind, Role
from hetero_mmoe.schema import check_setting

Settings: TypeAlias = Config | ConfigDict | Mapping[str, Any] | None
"""What may stand wherever a config is taken. A mapping is nested, or has dotted keys."""

_AUTOMATIC_AT_ZERO = ("train.epochs", "train.eval_every")
_NEAR = 0.85  # difflib's similarity, above which a key is taken for a slip of the hand
_WithKinds = TypeVar("_WithKinds", bound=SectionWithKinds)


def resolve(
    settings: Settings = None, kinds: registry.Kinds | None = None, inherited: Mapping[str, Any] | None = None
) -> Config:
    """Checks `settings`, and fills in the defaults for the keys left out.

    Args:
        settings: A value may be given as the text of a flag: `1e3` for an integer, `mlp,cin` for a tuple.
        kinds: The user's own, if they are loaded already. Otherwise the files of `imports` are run.
        inherited: The values of an earlier run, by dotted key, which take the place of the defaults.
    """
    if isinstance(settings, Config):
        return _check_edits(settings)
    config = _build_from_plain_keys(settings, inherited or {})
    if kinds is None:
        kinds = load_imports({"imports": config.imports})
    config = dataclasses.replace(config, imported_kinds=kinds)
    config = _add_kinds(config, registry.list_users_kinds() | kinds)
    _check_rules_of_kinds(config)
    return _mark_resolved(config)


def resolve_plain_keys(settings: Settings) -> Config:
    """Does the part of `resolve` that needs no kind's class, for commands that do without JAX."""
    config = _build_from_plain_keys(settings, {})
    if not config.imports:
        _check_names(config, registry.list_users_kinds())
    unchecked = config.from_preset | config.written
    sections: dict[str, Any] = {}
    for prefix, section in config.sections_with_kinds.items():
        keys = [key for key in unchecked if key.startswith(f"{prefix}.") and _find_type(key) is None]
        kind_settings = {key.removeprefix(f"{prefix}."): unchecked[key] for key in keys}
        sections[prefix] = dataclasses.replace(section, kind_settings=kind_settings)
    return _mark_resolved(dataclasses.replace(config, **sections))


def list_given(settings: Settings) -> dict[str, Any]:
    """Returns the keys that `settings` give, dotted, with their values still unchecked."""
    if isinstance(settings, Config):
        return settings.given
    if not isinstance(settings, ConfigDict | Mapping | None):
        raise InputError(f"A config must be a Config or a mapping of its keys, and not {settings!r}.")
    return flatten(settings or {})


def load_imports(given: Mapping[str, Any]) -> registry.Kinds:
    """Runs the files of key `imports`, if it is among those `given`, and returns the kinds that they register."""
    kinds: registry.Kinds = {}
    for location in check_setting("imports", given.get("imports", ()), TYPES["imports"]):
        kinds |= imports.load(location)
    return kinds


def fill_defaults(config: Config, choices: Mapping[str, Any]) -> Config:
    """Returns the config with those of `choices`, by dotted key, for which nobody has set a value other than `auto`."""
    given = config.given
    values = list_values(config)
    set_keys = config.set_keys
    taken = {}
    for key, choice in choices.items():
        if key not in set_keys or _is_automatic(key, values[key]):
            taken[key] = check_setting(key, choice, TYPES[key])
    config = dataclasses.replace(
        replace_values(config, taken),
        written={key: value for key, value in given.items() if key not in taken},
        from_preset={key: value for key, value in config.from_preset.items() if key not in taken},
        inherited=config.inherited | taken,
    )
    _check_plain_rules(config)
    return _mark_resolved(config)


def _mark_resolved(config: Config) -> Config:
    return dataclasses.replace(config, resolved=list_values(config))


def _is_automatic(key: str, value: Any) -> bool:
    """Returns whether a value asks the data to decide."""
    return value is None or (key in _AUTOMATIC_AT_ZERO and value == 0)


def _check_edits(config: Config) -> Config:
    """Checks the values that came from a constructor or from `dataclasses.replace`."""
    given = config.given
    if given == config.written:
        return config
    has_new_imports = given.get("imports") != config.written.get("imports") and config.imports
    return resolve(given, None if has_new_imports else config.imported_kinds | config.users_kinds, config.inherited)


def _build_from_plain_keys(settings: Settings, inherited: Mapping[str, Any]) -> Config:
    """Returns a config with no kinds yet. Their keys wait, unchecked, in `written`, `from_preset` and `inherited`."""
    written = _check_plain_values(list_given(settings))
    if written.get("preset", "").lower() == "none":
        written["preset"] = ""
    from_preset = {}
    if written.get("preset") not in (None, "", inherited.get("preset")):  # an inherited one has set its keys already
        name = check_choice("Config key preset", written["preset"], PRESETS)
        from_preset = _check_plain_values(PRESETS[name].settings)
    inherited = _check_plain_values(inherited)
    values = inherited | from_preset | written
    config = replace_values(Config(), values)
    if values.get("model.encoder", config.model.encoder) != config.model.encoder:  # `ModelConfig` has taken `joint`
        raise InputError(
            f"model.encoder=streaming takes model.attention=mla or mha, and {config.model.attention} needs "
            "model.encoder=joint."
        )
    config = dataclasses.replace(config, written=written, from_preset=from_preset, inherited=inherited)
    for key in written:
        if _find_type(key) is None and not _may_belong_to_a_kind(key, config):
            _refuse_unknown_key(key, config, None)
    _check_plain_rules(config)
    return config


def _find_type(key: str) -> Any:
    """Returns the annotation of a plain key, or None for any other key."""
    if key in TYPES:
        return TYPES[key]
    for name, annotation in TYPES.items():
        if key.startswith(f"{name}.") and typing.get_origin(annotation) is dict:
            return typing.get_args(annotation)[1]
    return None


def _check_plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for key, value in values.items():
        annotation = _find_type(key)
        if typing.get_origin(annotation) is dict:
            raise InputError(f"Set config key {key} one entry at a time, as {key}.NAME.")
        if annotation is None:
            checked[key] = tuple(value) if isinstance(value, list) else value
        else:
            checked[key] = check_setting(key, value, annotation)
    return checked


def _may_belong_to_a_kind(key: str, config: Config) -> bool:
    """Returns whether a key has the form `SECTION.KIND.FIELD`, with a kind that exists or that `imports` may add."""
    prefix, _, rest = key.partition(".")
    name, _, field = rest.rpartition(".")
    section = config.sections_with_kinds.get(prefix)
    if not (section and name and field) or name in section.__dataclass_fields__:
        return False
    users_kinds = registry.list_users_kinds()
    is_known = any(name in registry.list_names(role, users_kinds) for role in section.roles)
    return is_known or bool(config.imports) or key in config.inherited


def _check_plain_rules(config: Config) -> None:
    model = config.model
    divisors = {"model.heads": model.heads}
    if model.embedding.combiner == "concat":
        divisors["model.embedding.hashes"] = model.embedding.hashes
    for key, divisor in divisors.items():
        if model.width % divisor:
            raise InputError(f"model.width ({model.width}) must be a multiple of {key} ({divisor}).")
    if model.expert_width == 1:
        raise InputError("model.expert_width must be 0 or at least 2, since the norm of one number is a constant.")
    if config.train.shard_tables and config.train.parallel != "mesh":
        raise InputError("train.shard_tables needs train.parallel=mesh.")


def _add_kinds(config: Config, users_kinds: registry.Kinds) -> Config:
    """Returns the config with the user's classes among its chosen kinds, and with the checked keys of all of those."""
    _check_names(config, users_kinds)
    written = _check_kind_values(config.written, config, users_kinds)
    from_preset = _check_kind_values(config.from_preset, config, users_kinds)
    config = dataclasses.replace(config, written=written, from_preset=from_preset)
    values = config.inherited | from_preset | written

    sections: dict[str, Any] = {}
    for prefix, section in config.sections_with_kinds.items():
        for _, role, name in section.list_choices():
            section = _add_kind(section, prefix, _find_kind(role, name, users_kinds), values)
        sections[prefix] = section
    for name in sections["model"].task_experts:  # which are known only now that the mixture has its keys
        _check_name("model.ple.own", "expert", name, users_kinds)
        sections["model"] = _add_kind(sections["model"], "model", _find_kind("expert", name, users_kinds), values)
    return dataclasses.replace(config, **sections)


def _check_names(config: Config, users_kinds: registry.Kinds) -> None:
    for section in config.sections_with_kinds.values():
        for key, role, name in section.list_choices():
            _check_name(key, role, name, users_kinds)


def _check_name(key: str, role: Role, name: str, users_kinds: registry.Kinds) -> None:
    names = registry.list_names(role, users_kinds)
    if role == "encoder":
        names.append(NO_ENCODER)
    if name not in names:
        raise InputError(
            f"Config key {key} names {name!r}, which is no kind of {role}. {suggest(name, names)} "
            "For one of your own, name its file in `imports`."
        )


def _find_kind(role: Role, name: str, users_kinds: registry.Kinds) -> Kind:
    return users_kinds.get((role, name)) or registry.load_built_in(role, name)


def _list_kind_keys(config: Config, users_kinds: registry.Kinds, names: Collection[str] | None) -> dict[str, Key]:
    """Returns the dotted keys of the kinds with these `names`, chosen or not, or of all kinds if that is None."""
    keys: dict[str, Key] = {}
    for prefix, section in config.sections_with_kinds.items():
        for role in section.roles:
            for name in registry.list_names(role, users_kinds):
                if names is None or name in names:
                    fields = section.list_keys_of(_find_kind(role, name, users_kinds))
                    keys |= {f"{prefix}.{name}.{field}": key for field, key in fields.items()}
    return keys


def _check_kind_values(values: Mapping[str, Any], config: Config, users_kinds: registry.Kinds) -> dict[str, Any]:
    """Returns `values` with the kinds' keys checked too. An inherited key may belong to a class that is absent."""
    unchecked = [key for key in values if _find_type(key) is None]
    names = {key.partition(".")[2].rpartition(".")[0] for key in unchecked}
    keys = _list_kind_keys(config, users_kinds, names)
    checked = dict(values)
    for key in unchecked:
        if key in keys:
            checked[key] = check_setting(key, values[key], keys[key].annotation)
        elif key not in config.inherited:
            _refuse_unknown_key(key, config, users_kinds)
    return checked


def _add_kind(section: _WithKinds, prefix: str, kind: Kind, values: Mapping[str, Any]) -> _WithKinds:
    """Returns the section with one more kind's settings, and with that kind itself if it is the user's."""
    start = f"{prefix}.{kind.name}."
    kind_values = {key.removeprefix(start): value for key, value in values.items() if key.startswith(start)}
    settings = {} if kind.cls else kind_values  # with no class to check them against, they stay as they were saved
    for field, key in section.list_keys_of(kind).items():
        if field in kind_values:
            value = check_setting(start + field, kind_values[field], key.annotation)
            if not key.has_default or value != key.default:
                settings[field] = value
        elif key.has_default:  # it is saved with the run, and so must pass as a value
            check_setting(start + field, key.default, key.annotation)
        elif key.is_required:
            raise InputError(f"Config key {start}{field} needs a value, since {kind.cls.__name__} gives it no default.")
    chosen_kinds = section.users_kinds
    if not kind.is_built_in and kind not in chosen_kinds:
        chosen_kinds += (kind,)
    kind_settings = section.kind_settings | {f"{kind.name}.{field}": value for field, value in settings.items()}
    return dataclasses.replace(section, users_kinds=chosen_kinds, kind_settings=kind_settings)


def _check_rules_of_kinds(config: Config) -> None:
    """Lets each class refuse the settings that it cannot work with, unless an earlier run has had that kind."""
    values = list_values(config)
    for section in config.sections_with_kinds.values():
        for key, role, name in section.list_choices():
            check_config = getattr(section.find_kind(role, name).cls, "check_config", None)
            if check_config and config.inherited.get(key) != values[key]:
                check_config(section)
    if config.data.history_length == UNLIMITED and config.model.reads_history and not config.model.keeps_state:
        raise InputError(
            f"data.history_length={UNLIMITED}, which is no limit, needs model.encoder=streaming, "
            "or another encoder that keeps a state."
        )


def _refuse_unknown_key(key: str, config: Config, users_kinds: registry.Kinds | None) -> NoReturn:
    """Names the nearest key. The kinds' keys are searched only if no plain key is near, as they need JAX."""
    known = list(DEFAULTS)
    is_near_a_plain_key = _find_namesakes(key, known) or difflib.get_close_matches(key, known, cutoff=_NEAR)
    if users_kinds is not None or not is_near_a_plain_key:
        users_kinds = users_kinds or registry.list_users_kinds() | load_imports(config.written)
        known += _list_kind_keys(config, users_kinds, None)
    namesakes = _find_namesakes(key, known)
    hint = f"Did you mean {namesakes[0]!r}?" if len(namesakes) == 1 else suggest(key, namesakes or known)
    raise InputError(f"There is no config key {key!r}. {hint}")


def _find_namesakes(key: str, known: Collection[str]) -> list[str]:
    """Returns the keys that end like `key`, or whose initials do: `lr` finds `train.learning_rate`."""
    wanted = key.rpartition(".")[2]
    namesakes = []
    for candidate in known:
        name = candidate.rpartition(".")[2]
        initials = "".join(word[0] for word in name.split("_") if word)
        if wanted in (name, initials):
            namesakes.append(candidate)
    return namesakes

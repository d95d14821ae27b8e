"""A pipeline file, with what it includes, as one `Campaign` for each target. docs/campaign.md has the keys."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetero_mmoe import files, limits
from hetero_mmoe.campaign import simulated
from hetero_mmoe.data import strict_yaml
from hetero_mmoe.data.strict_yaml import Section
from hetero_mmoe.data.table_settings import read_notation
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.selection.inputs import source_of
from hetero_mmoe.selection.settings import MODELS, Settings
from hetero_mmoe.tables import tfds
from hetero_mmoe.tables.notation import SETTINGS
from hetero_mmoe.tables.parts import located
from hetero_mmoe.tables.reader import Source

_SHARED = ["table", "people", "id", "categorical", "keep", "exclude", "split", "downsample", "selection", "models"]
_SHARED += ["tolerance", "resamples", "seed", "engine", "master", *SETTINGS]
_SPLIT = ("time", "time_format", "group", "valid", "test")
_WORDS, _COUNTS = ("method", "relevance", "redundancy", "combine"), ("k", "bins", "max_rows")


@dataclass(frozen=True)
class Split:
    """At random, unless there is a column for the `time` or the `group`."""

    valid: float | str  # a share of the rows, or the time where it starts
    test: float | str
    time: str | None
    time_format: str | None
    group: str | None


@dataclass(frozen=True)
class Campaign:
    name: str
    table: str
    people: str | None
    id: str | None
    label: str
    positive: tuple[str, ...]
    at_least: float | None
    other_labels: tuple[str, ...]
    split: Split
    downsample: float  # others for each responder; 0 keeps all
    selection: Settings
    models: tuple[str, ...]
    tolerance: float
    resamples: int
    engine: str
    master: str | None

    @property
    def source(self) -> Source:
        named = filter(None, (self.id, self.split.time, self.split.group))
        return source_of(self.table, self.selection, [*self.other_labels, *named])


def load(path: Path) -> list[Campaign]:
    content = _with_includes(path, (), [])
    targets = content.pop("targets", None) or {}
    if not targets:
        raise InputError(f"{path}: `targets` is required, as in `targets: {{churn: {{label: churned}}}}`.")
    sections = {name: Section(_merged(content, own), str(path)) for name, own in targets.items()}
    for name, section in sections.items():
        if not re.fullmatch(r"\w[\w-]{0,63}", name) or [other.lower() for other in targets].count(name.lower()) > 1:
            raise InputError(
                f"{path}: the target {name!r} names a folder, so it must be distinct letters, digits, _ or -."
            )
        if "label" not in section:
            raise section.refuse(f"targets.{name}.label", "is required.")
    labels = tuple(section.text("label") for section in sections.values())
    return [_campaign(name, section, labels, path) for name, section in sections.items()]


def _with_includes(path: Path, including: tuple[Path, ...], read: list[Path]) -> dict[str, Any]:
    """Keys are checked, and paths resolved, in the file that has them."""
    if path.resolve() in including:
        raise InputError(f"{path} includes itself. Remove that `include`.")
    read.append(path)
    if len(read) > limits.INCLUDED_FILES:
        raise InputError(f"{read[0]} includes more than {limits.INCLUDED_FILES} files, which is the limit.")
    top = Section(content := strict_yaml.load(path), str(path), keys=[*_SHARED, "targets", "include"])
    targets = top.section("targets")
    parts = [(targets.section(name, [*_SHARED, "label", "positive", "at_least"]), name) for name in targets.keys]
    for section, own in [(top, content), *((section, content["targets"][name] or {}) for section, name in parts)]:
        section.section("split", _SPLIT)
        section.section("selection", [*_WORDS, *_COUNTS, "floor"])
        for key in (key for key in ("table", "people") if key in section):
            own[key] = _location(section.text(key), path.parent)
        if "exclude" in section.keys:
            own["exclude"] = list(section.texts("exclude"))
    for name in (name for name in targets.keys if name not in targets):
        content["targets"][name] = {}
    merged: dict[str, Any] = {}
    for name in top.texts("include"):
        included = _with_includes(path.parent / files.expanded(name), (*including, path.resolve()), read)
        merged = _merged(merged, included)
    return _merged(merged, {key: value for key, value in content.items() if key != "include"})


def _location(text: str, folder: Path) -> str:
    if text.startswith(simulated.PREFIX):
        simulated.check_name(text)
    return text if text.startswith((simulated.PREFIX, tfds.PREFIX)) else located(text, folder)


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Mappings are merged, and a value replaces. But exclusions add up: losing one would let a leak back in."""
    merged = base | own
    for key in base.keys() & own.keys():
        if isinstance(base[key], dict) and isinstance(own[key], dict) and key != "split":
            merged[key] = _merged(base[key], own[key])
        elif key == "exclude" and isinstance(base[key], list) and isinstance(own[key], list):
            merged[key] = list(dict.fromkeys(base[key] + own[key]))
    return merged


def _campaign(name: str, section: Section, labels: tuple[str, ...], path: Path) -> Campaign:
    for model in (models := section.texts("models") or MODELS):
        if model not in MODELS:
            raise section.refuse("models", f"cannot have {model!r}. {suggest(model, MODELS)}")
    chosen = section.section("selection")
    options: dict[str, Any] = {key: section.texts(key) for key in ("categorical", "keep", "exclude")}
    options |= {"k": 30, "seed": _count(section, "seed", 0), "floor": _within(chosen, "floor", Settings.floor, 1)}
    options |= {key: chosen.text(key) for key in _WORDS if key in chosen}
    options |= {key: _count(chosen, key, 0) for key in _COUNTS if key in chosen}
    options |= {key: value for key, value in vars(read_notation(section)).items() if key in SETTINGS}
    try:
        selection = Settings(**options)
    except InputError as error:
        raise InputError(f"{path}: in `selection`, {error}") from None
    if "positive" in section and "at_least" in section:
        raise section.refuse(f"targets.{name}.at_least", "cannot go with `positive`. Choose one.")
    engine = section.choice("engine", ("local", "spark")) if "engine" in section else "local"
    if "master" in section and engine != "spark":
        raise section.refuse("master", "needs `engine: spark`.")
    return Campaign(
        name=name,
        table=section.text("table"),
        people=section.optional("people"),
        id=section.optional("id"),
        label=section.text("label"),
        positive=section.texts("positive"),
        at_least=section.number("at_least") if "at_least" in section else None,
        other_labels=labels,
        split=_split(section.section("split")),
        downsample=_within(section, "downsample", 0, 10**6),
        selection=selection,
        models=models,
        tolerance=_within(section, "tolerance", 0.002, 0.5),
        resamples=_count(section, "resamples", 20),
        engine=engine,
        master=section.optional("master"),
    )


def _split(section: Section) -> Split:
    if "time" in section and "group" in section:
        raise section.refuse("group", "cannot go with `split.time`. Choose one.")
    texts = [section.optional(key) or "0.2" for key in ("valid", "test")]
    are_shares = [bool(re.fullmatch(r"0?\.\d+", text)) for text in texts]
    valid, test = map(float, texts) if all(are_shares) else texts
    if isinstance(valid, float) and isinstance(test, float):
        if not (valid > 0 and test > 0 and valid + test < 1):
            raise section.refuse("valid", "and `split.test` must be above 0, and leave rows for training.")
    elif any(are_shares) or "time" not in section:
        raise section.refuse(
            "valid", "and `split.test` must both be shares such as 0.2, or with `split.time` both times."
        )
    return Split(valid, test, *(section.optional(key) for key in ("time", "time_format", "group")))


def _within(section: Section, key: str, default: float, most: float) -> float:
    if not 0 <= (value := section.number(key) if key in section else default) <= most:
        raise section.refuse(key, f"must be from 0 to {most:,}.")
    return value


def _count(section: Section, key: str, default: int) -> int:
    if (value := _within(section, key, default, 2**31)) % 1:
        raise section.refuse(key, "must be a whole number.")
    return int(value)

"""An experiment: a base config, variants of it, and what to compare. docs/experiments.md has the keys."""

import copy
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash
from ml_collections import ConfigDict

from hetero_mmoe.config import Config, default_config, flatten, resolve
from hetero_mmoe.errors import InputError, check_choice, suggest

METRICS = ("auc", "logloss", "rmse", "mae")  # the two of a binary task, then those of a number
SPLITS = ("test", "valid")
_LEARNERS = ("lightgbm", "als", "selection")  # beside "ranker"
_READ_BY_THOSE = (
    "seed",
    "data.",
    "simulator.",
    "model.aggregates",
    "model.encoder",
    "model.embedding.",
    "train.task_weights.",
)
_DETAILS = ("experts", "items")
_PUBLISHED = (*METRICS, *(f"{metric}_gain" for metric in METRICS))
_MOST_PRIMARY, _MOST_SEEDS, _LONGEST_FOLDER = 3, 1000, 60
_DEFAULTS: dict[str, Any] = {
    "title": "Ablation",
    "note": "",
    "data": "simulator",
    "variants": {},
    "grid": {},
    "reference": "",
    "against": {},
    "seeds": 3,
    "primary": (),
    "primary_seeds": 0,
    "split": "test",
    "details": (),
    "along": "",
    "published": {},
    "published_by": "Published",
}


def default_experiment() -> ConfigDict:
    """For an experiment file to edit. Its `base` is the default config; other dicts stay dicts, in their order."""
    return ConfigDict(copy.deepcopy(_DEFAULTS) | {"base": default_config()}, type_safe=False, convert_dict=False)


class Contrast(NamedTuple):
    variant: str
    against: str
    task: str
    metric: str = "auc"


@dataclass(frozen=True)
class Variant:
    name: str
    folder: str
    changes: dict[str, Any]
    config: Config  # with the first seed
    learner: str
    options: dict[str, Any]  # of a learner other than the ranker
    seeds: tuple[int, ...]

    @property
    def reads(self) -> tuple[str, ...]:
        """How the config keys start that can change its results."""
        return _READ_BY_THOSE if self.learner in _LEARNERS else ("",)


@dataclass(frozen=True)
class Experiment:
    title: str
    note: str
    data: Any  # as for --data; or a description; or a function that fills a folder and returns one
    variants: dict[str, Variant]
    reference: str
    against: dict[str, str]  # other references, for some variants
    primary: tuple[Contrast, ...]
    split: str
    details: tuple[str, ...]
    along: str
    published: dict[str, dict[str, dict[str, float]]]  # by variant, task and metric
    published_by: str


def parse(written: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any], **replaced: Any) -> Experiment:
    """`overrides` change the base config, and `replaced` the experiment's own keys."""
    if "variants" not in written and "grid" not in written:
        raise InputError("The file is no experiment: it has no `variants`. docs/experiments.md shows one.")
    given: dict[str, Any] = _DEFAULTS | {"base": {}} | dict(written.items()) | replaced
    for key in (key for key in given if key not in (*_DEFAULTS, "base")):
        raise InputError(f"An experiment has no key {key!r}. {suggest(key, [*_DEFAULTS, 'base'])}")
    base, deltas = flatten(_mapping("base", given["base"])) | dict(overrides), _deltas(given)
    first_seed, primary = resolve(base).seed, _contrasts(given["primary"], deltas)
    fewest = _count("seeds", given["seeds"], 1)
    most = max(fewest, _count("primary_seeds", given["primary_seeds"], 0))
    variants, folders = {}, folders_of(deltas)
    for name, delta in deltas.items():
        count = most if any(name in contrast[:2] for contrast in primary) else fewest
        variants[name] = _variant(name, folders[name], base, delta, tuple(range(first_seed, first_seed + count)))
    for one, other in itertools.combinations(variants.values(), 2):
        if one.folder == other.folder:
            raise InputError(f"The variants {one.name!r} and {other.name!r} would share a folder. Rename one.")
    return Experiment(
        title=str(given["title"]),
        note=str(given["note"]),
        data=given["data"].to_dict() if isinstance(given["data"], ConfigDict) else given["data"],
        variants=variants,
        reference=check_choice("`reference`", given["reference"] or next(iter(variants)), variants),
        against={
            check_choice("A variant in `against`", name, variants): check_choice(
                "A variant in `against`", other, variants
            )
            for name, other in _mapping("against", given["against"]).items()
        },
        primary=primary,
        split=check_choice("`split`", given["split"], SPLITS),
        details=tuple(check_choice("`details`", detail, _DETAILS) for detail in _sequence("details", given["details"])),
        along=given["along"] and check_choice("`along`", given["along"], flatten(_mapping("grid", given["grid"]))),
        published=_published(given["published"], variants),
        published_by=str(given["published_by"]),
    )


def folders_of(variants: Iterable[str]) -> dict[str, str]:
    """A long name is cut. If it is then like another, as happens in a grid, a hash sets it apart."""
    plain = {name: re.sub(r"[^\w=+]+", "-", name.lower()).strip("-") for name in variants}
    uses, folders = Counter(whole[:_LONGEST_FOLDER] for whole in plain.values()), {}
    for name, whole in plain.items():
        cut = whole[:_LONGEST_FOLDER]
        folders[name] = f"{cut}-{xxhash.xxh32_hexdigest(name.encode())}" if cut != whole and uses[cut] > 1 else cut
    return folders


def _deltas(given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Every variant at every point of the grid."""
    named = {name: _mapping(f"variants[{name!r}]", d) for name, d in _mapping("variants", given["variants"]).items()}
    grid = {key: _sequence(f"grid[{key!r}]", x) for key, x in flatten(_mapping("grid", given["grid"])).items()}
    deltas = {}
    for (name, delta), *point in itertools.product((named or {"": {}}).items(), *grid.values()):
        changes = dict(zip(grid, point, strict=True))
        for key in changes.keys() & flatten(delta).keys():
            raise InputError(f"Variant {name!r} sets {key}, and so does `grid`. Remove one.")
        if name and (learner := _learner(changes)) not in ("ranker", _learner(delta)):
            raise InputError(f"`grid` has keys of {learner}, and {name!r} is no {learner} variant.")
        words = [f"{key.rpartition('.')[2]}={value}" for key, value in changes.items()]
        deltas[", ".join(filter(None, [str(name), *words]))] = delta | changes
    if len(deltas) < 2:
        raise InputError("An experiment needs two variants at least. Fill `variants` or `grid`.")
    return deltas


def _learner(delta: dict[str, Any]) -> str:
    return next((kind for kind in _LEARNERS if any(str(key).split(".")[0] == kind for key in delta)), "ranker")


def _variant(name: str, folder: str, base: dict[str, Any], delta: dict[str, Any], seeds: tuple[int, ...]) -> Variant:
    try:
        changes = json.loads(json.dumps(flatten(delta), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"Variant {name!r} must hold only text, finite numbers and lists of them ({error}).") from None
    learner = _learner(delta)
    _mapping(f"variants[{name!r}][{learner!r}]", delta.get(learner, {}))
    options = {key.partition(".")[2]: value for key, value in changes.items() if key.startswith(f"{learner}.")}
    settings = {key: value for key, value in changes.items() if not key.startswith(f"{learner}.")}
    for key in (key for key in settings if key == "seed" or key.startswith("simulator.")):
        raise InputError(f"Variant {name!r} sets {key}, but variants share their seeds and rows. Set it in `base`.")
    try:
        variant = Variant(name, folder, changes, resolve(base | settings), learner, options, seeds)
    except InputError as error:
        raise InputError(f"Variant {name!r}: {error}") from None
    if not variant.folder:
        raise InputError(f"The name of variant {name!r} needs a letter or a digit.")
    return variant


def _contrasts(written: Any, variants: Iterable[str]) -> tuple[Contrast, ...]:
    contrasts = []
    for item in _sequence("primary", written):
        if not isinstance(item, list | tuple) or len(item) not in (3, 4) or item[0] == item[1]:
            raise InputError(f"`primary` lists {item!r}. An item is (variant, another, task) or that and a metric.")
        contrasts.append(contrast := Contrast(*item))
        for name in contrast[:2]:
            check_choice("A variant in `primary`", name, variants)
        check_choice("A metric in `primary`", contrast.metric, METRICS)
    if len(contrasts) > _MOST_PRIMARY:
        raise InputError(f"`primary` takes up to {_MOST_PRIMARY} contrasts. All others are shown as exploratory.")
    return tuple(contrasts)


def _published(written: Any, variants: Iterable[str]) -> dict[str, dict[str, dict[str, float]]]:
    published: dict[str, dict[str, dict[str, float]]] = {}
    for name, tasks in _mapping("published", written).items():
        own = published.setdefault(check_choice("A variant in `published`", name, variants), {})
        for task, figures in _mapping(f"published[{name!r}]", tasks).items():
            own[task] = _mapping(f"published[{name!r}][{task!r}]", figures)
            for key, figure in own[task].items():
                check_choice("A key in `published`", key, _PUBLISHED)
                if not isinstance(figure, int | float):
                    raise InputError(f"`published` has {figure!r}, which is not a number.")
    return published


def _mapping(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, ConfigDict | Mapping):
        raise InputError(f"`{key}` must be a dict, and is {value!r}.")
    return dict(value.items())


def _sequence(key: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | range):
        raise InputError(f"`{key}` must be a list, and is {value!r}.")
    return tuple(value)


def _count(key: str, value: Any, least: int) -> int:
    if not isinstance(value, int) or not least <= value <= _MOST_SEEDS:
        raise InputError(f"`{key}` cannot be {value!r}. It is a number of seeds, from {least} to {_MOST_SEEDS:,}.")
    return value

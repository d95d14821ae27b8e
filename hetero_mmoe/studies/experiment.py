"""An experiment: a base config, its variants, and what to compare. Its keys make docs/reference/experiment.md."""

import dataclasses
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import xxhash
from ml_collections import ConfigDict
from pydantic import Field

from hetero_mmoe.config import Config, as_dict, default_config, flatten, resolve
from hetero_mmoe.config.editable import EditableConfig
from hetero_mmoe.config.keys import CAUSAL_ATTENTION
from hetero_mmoe.config.presets import PRESETS
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.schema import Schema
from hetero_mmoe.studies.columns import check_measures
from hetero_mmoe.studies.search_space import Space, checked_space, extremes

# Each metric's place among those that its kind of task is compared by.
METRICS = {"auc": 0, "logloss": 1, "gauc": 2, "rmse": 0, "mae": 1, "ndcg@10": 0, "hr@10": 1, "mrr": 2}
HIGHER_IS_BETTER = ("auc", "gauc", "ndcg@10", "hr@10", "mrr")
SPLITS = ("test", "valid")
_LEARNERS = ("lightgbm", "als", "selection")  # beside "ranker"
_READ_BY_OTHER_LEARNERS = (
    "seed",
    "data.",
    "simulator.",
    "model.aggregates",
    "model.embedding.",
    "model.item_counts",
    "train.task_weights.",
)
_LONGEST_FOLDER = 60
_Seeds = Annotated[int, Field(ge=0, le=1000)]
_Published: Any = Literal[*METRICS, *(f"{metric}_gain" for metric in METRICS)]


class ExperimentKeys(Schema):
    """The keys of an experiment file.

    Attributes:
        title: The start of each table's caption.
        note: A remark under the tables.
        label: The leaderboard's LaTeX label, which the other tables' labels start with. By default it is `tab:` and the
            title.
        data: A dataset's name, a description's path relative to this file, a description as a dict, or a function that
            fills a folder and returns one.
        logs: In place of `data`: several datasets by name, on each of which the whole experiment runs.
        base: The config that all variants start from.
        variants: Each variant's name, with the config keys that it changes. Variants share their seeds and rows, so
            none may change `seed` or `simulator.*`.
        grid: Config keys, each with a list of values. Every variant runs at every point, under a name such as `mean,
            history_length=16`.
        search: Keys to tune, each with a list of values or a range: `low`, `high` and optionally `log`. Integer ends
            give integers, unless the config key takes fractions. For a key of LightGBM or ALS, write `0.0` to get
            fractions. `train.task_weights` cannot be tuned, since it changes what the loss means.
        trials: The number of tuning trials for each variant whose learner has a key in `search`.
        untuned: Variants that are not tuned.
        reference: The variant that the others are compared with. By default it is the first.
        against: Other references for some variants, as `{variant: reference}`.
        seeds: The number of seeds for each variant, counted from `base.seed`.
        primary: Comparisons that are declared in advance, each as `(variant, against, task)`. They are on AUC, unless a
            fourth item names `gauc`, `logloss`, `rmse`, `mae`, `ndcg@10`, `hr@10` or `mrr`.
        primary_seeds: The number of seeds for the variants in `primary`, if it is more than `seeds`.
        split: The rows to evaluate on. Use `valid` while you are still choosing: the results then hold nothing of the
            test rows.
        columns: The leaderboard's columns: metrics, `sd`, `parameters`, `table_parameters`, `flops`,
            `flops_per_candidate`, `rows_per_s`, `seconds` and `mean_rank`. `LOG/auc`, `TASK/auc` and `LOG/TASK/auc`
            narrow a metric down.
        details: Further tables. `experts` has gate use and expert correlation. `items` has memory, hash collisions, and
            the metrics on items unseen in training.
        along: A key of `grid`, along which the figures of cost and size draw lines.
        published: Others' figures to show beside yours, as `{variant: {task: {"auc": 0.9}}}`. A metric's name may end
            in `_gain`.
        published_by: The name under which the tables show those figures.
    """

    model_config = {"coerce_numbers_to_str": True}

    title: str = "Ablation"
    note: str = ""
    label: str = ""
    data: Any = "simulator"
    logs: dict[str, Any] = {}
    base: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    grid: dict[str, Any] = {}
    search: dict[str, Any] = {}
    trials: Annotated[int, Field(ge=1, le=1000)] = 20
    untuned: tuple[str, ...] = ()
    reference: str = ""
    against: dict[str, str] = {}
    seeds: Annotated[_Seeds, Field(ge=1)] = 3
    primary: Annotated[tuple[Any, ...], Field(max_length=3)] = ()
    primary_seeds: _Seeds = 0
    split: Literal["test", "valid"] = "test"
    columns: tuple[str, ...] = ()
    details: tuple[Literal["experts", "items"], ...] = ()
    along: str = ""
    published: dict[str, dict[str, dict[_Published, float]]] = {}
    published_by: str = "Published"


class LogKeys(Schema):
    """The keys of an entry of `logs`. The experiment's schema checks the values that replace its own.

    Attributes:
        data: The dataset, in any form that the experiment's `data` takes. By default it is the entry's name.
        data_dir: The folder of its files, relative to `--data_dir`, or else to the experiment's file. With
            `--data_dir`, a public dataset's folder is by default its name.
        base: Config keys that replace those of the experiment's `base` on this dataset.
        variants: Further changes to some variants on this dataset.
        without: Variants that are not run on this dataset.
        seeds: Replaces the experiment's `seeds`.
        trials: Replaces the experiment's `trials`.
        primary: This dataset's primary comparisons. They name tasks, so an experiment with `logs` has them only here.
        published: This dataset's published figures, which likewise stand only here.
        published_by: Replaces the experiment's `published_by`.
        note: A remark under this dataset's tables.
    """

    data: Any = None
    data_dir: str | Path = ""
    base: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    without: tuple[str, ...] = ()
    seeds: Any = None
    trials: Any = None
    primary: Any = None
    published: Any = None
    published_by: Any = None
    note: Any = None


def default_experiment() -> ConfigDict:
    """Returns the defaults, for an experiment file to edit. `base` is a config; other dicts stay dicts, in order."""
    return ConfigDict(dict(ExperimentKeys()) | {"base": default_config()}, type_safe=False, convert_dict=False)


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
    search: Space  # the keys that are still to be tuned

    @property
    def reads(self) -> tuple[str, ...]:
        """How the config keys start that can change its results."""
        return _READ_BY_OTHER_LEARNERS if self.learner in _LEARNERS else ("",)


@dataclass(frozen=True)
class Experiment:
    title: str
    note: str
    label: str  # of the leaderboard in LaTeX. Those of the other tables start with it
    data: Any  # as for --data; or a description; or a function that fills a folder and returns one
    logs: dict[str, Any]  # as they are written. `logs.parse_logs` makes an experiment of each
    variants: dict[str, Variant]
    trials: int  # for each variant that is tuned
    reference: str
    against: dict[str, str]  # other references, for some variants
    primary: tuple[Contrast, ...]
    split: str
    columns: tuple[str, ...]  # of the leaderboard. With none, it has the usual ones
    details: tuple[str, ...]
    along: str
    published: dict[str, dict[str, dict[str, float]]]  # by variant, task and metric
    published_by: str
    log: str = ""  # its name among several
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # why, by variant


def parse(written: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any], **replaced: Any) -> Experiment:
    """Returns the checked experiment. `overrides` change the base config, and `replaced` its own keys."""
    if "variants" not in written and "grid" not in written:
        raise InputError("The file is no experiment: it has no `variants`. docs/experiments.md shows one.")
    keys = ExperimentKeys.checked(to_plain(written) | replaced, "The experiment")
    base = flatten(keys.base) | dict(overrides)
    deltas = _list_deltas(keys)
    note = keys.note
    encoder = {}
    if _needs_joint(keys, base, deltas):
        encoder = {"model.encoder": "joint"}  # for all variants, or they would differ in their encoders too
        note = f"{note} The encoder is `joint` unless a variant names one, since only that has every attention.".strip()
    base_config = resolve(base | encoder)
    primary = tuple(_parse_contrast(item, deltas) for item in keys.primary)

    folders = folders_of(deltas)
    variants = {}
    for name, delta in deltas.items():
        is_primary = any(name in (contrast.variant, contrast.against) for contrast in primary)
        count = max(keys.seeds, keys.primary_seeds) if is_primary else keys.seeds
        seeds = tuple(range(base_config.seed, base_config.seed + count))
        own_base = base if _has_encoder_of_preset(base | flatten(delta)) else base | encoder
        variants[name] = _parse_variant(name, folders[name], own_base, delta, seeds)
    variants |= _add_searches(variants, keys, flatten(as_dict(base_config)))
    _check_names(keys, variants)
    reference = check_choice("`reference`", keys.reference or next(iter(variants)), variants)
    check_measures(keys.columns)
    if not re.fullmatch(r"[\w:.-]*", keys.label, re.ASCII):
        raise InputError(f"`label` cannot be {keys.label!r}. It takes letters, digits and `:._-`, as in tab:results.")

    fields = {key: value for key, value in keys if key in Experiment.__dataclass_fields__}
    fields.update(variants=variants, primary=primary, reference=reference, note=note)
    fields["label"] = keys.label or make_label(keys.title)
    return Experiment(**fields)


def make_label(title: str) -> str:
    return "tab:" + "-".join(re.findall(r"[a-z\d]+", title.lower(), re.ASCII) or ["results"])


def leave_out(experiment: Experiment, reasons: dict[str, str]) -> Experiment:
    """Returns the experiment without these variants. If its reference is among them, the first left takes its place."""
    variants = {name: variant for name, variant in experiment.variants.items() if name not in reasons}
    if not variants:
        name, reason = next(iter(reasons.items()))
        raise InputError(f"No variant is left to run. As for {name!r}: {reason}")
    needed = [name for contrast in experiment.primary for name in contrast[:2] if name in reasons]
    if needed:
        raise InputError(f"Variant {needed[0]!r} is in `primary`, and so cannot be left out.")
    return dataclasses.replace(
        experiment,
        variants=variants,
        reference=experiment.reference if experiment.reference in variants else next(iter(variants)),
        against={name: other for name, other in experiment.against.items() if name in variants and other in variants},
        published={name: figures for name, figures in experiment.published.items() if name in variants},
        left_out=experiment.left_out | reasons,
    )


def _needs_joint(keys: ExperimentKeys, base: dict[str, Any], deltas: dict[str, Any]) -> bool:
    """Returns whether a variant that names no encoder may get an attention that the default one does not have."""
    searched = flatten(keys.search).get("model.attention")
    for delta in deltas.values():
        settings = base | flatten(delta)
        kinds = [settings.get("model.attention", "mla"), *(searched if isinstance(searched, list | tuple) else ())]
        names_encoder = "model.encoder" in settings or _has_encoder_of_preset(settings)
        if not names_encoder and any(kind not in CAUSAL_ATTENTION for kind in kinds):
            return True
    return False


def _has_encoder_of_preset(settings: dict[str, Any]) -> bool:
    preset = PRESETS.get(str(settings.get("preset")))
    return preset is not None and "model.encoder" in preset.settings


def _check_names(keys: ExperimentKeys, variants: dict[str, Variant]) -> None:
    for one, other in itertools.combinations(variants.values(), 2):
        if one.folder == other.folder:
            raise InputError(f"The variants {one.name!r} and {other.name!r} would share a folder. Rename one.")
    against = [*keys.against, *keys.against.values()]
    for key, names in {"against": against, "published": [*keys.published], "untuned": [*keys.untuned]}.items():
        for name in names:
            check_choice(f"A variant in `{key}`", name, variants)
    if keys.along:
        check_choice("`along`", keys.along, flatten(keys.grid))


def to_plain(value: Any) -> Any:
    """Returns `value` with a dict for every ConfigDict in it, in the order of its keys."""
    if isinstance(value, EditableConfig):
        return flatten(value)  # which leaves out the keys that were not assigned to
    if isinstance(value, Config):
        return value.given
    if isinstance(value, ConfigDict | Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    return value


def folders_of(variants: Iterable[str]) -> dict[str, str]:
    """Returns each variant's folder. A long name is cut, and gets a hash if it is then like another."""
    plain = {name: re.sub(r"[^\w=+]+", "-", name.lower()).strip("-") for name in variants}
    uses = Counter(whole[:_LONGEST_FOLDER] for whole in plain.values())
    folders = {}
    for name, whole in plain.items():
        cut = whole[:_LONGEST_FOLDER]
        folders[name] = f"{cut}-{xxhash.xxh32_hexdigest(name.encode())}" if cut != whole and uses[cut] > 1 else cut
    return folders


def _list_deltas(keys: ExperimentKeys) -> dict[str, dict[str, Any]]:
    """Returns the changes of every variant at every point of the grid, by name."""
    named = keys.variants
    grid = flatten(keys.grid)
    for key, values in grid.items():
        if not isinstance(values, list | tuple | range):
            raise InputError(f"`grid[{key!r}]` must be a list, and is {values!r}.")
    deltas = {}
    for (name, delta), *point in itertools.product((named or {"": {}}).items(), *grid.values()):
        changes = dict(zip(grid, point, strict=True))
        both = changes.keys() & flatten(delta).keys()
        if both:
            raise InputError(f"Variant {name!r} sets {min(both)}, and so does `grid`. Remove one.")
        learner = _find_learner(changes)
        if name and learner not in ("ranker", _find_learner(delta)):
            raise InputError(f"`grid` has keys of {learner}, and {name!r} is no {learner} variant.")
        words = [f"{key.rpartition('.')[2]}={value}" for key, value in changes.items()]
        deltas[", ".join(filter(None, [str(name), *words]))] = delta | changes
    if not deltas or not (named or grid):
        raise InputError("An experiment needs a variant. Fill `variants` or `grid`.")
    return deltas


def _find_learner(delta: dict[str, Any]) -> str:
    return next((kind for kind in _LEARNERS if any(str(key).split(".")[0] == kind for key in delta)), "ranker")


def _parse_variant(
    name: str, folder: str, base: dict[str, Any], delta: dict[str, Any], seeds: tuple[int, ...]
) -> Variant:
    try:
        changes = json.loads(json.dumps(flatten(delta), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"Variant {name!r} must hold only text, finite numbers and lists of them ({error}).") from None
    learner = _find_learner(delta)
    if not isinstance(delta.get(learner, {}), dict):
        raise InputError(f"`{learner}` of variant {name!r} must be a dict, and is {delta[learner]!r}.")
    options, settings = _split_off_options(learner, changes)
    for key in settings:
        if key == "seed" or key.startswith("simulator."):
            raise InputError(f"Variant {name!r} sets {key}, but variants share their seeds and rows. Set it in `base`.")
    try:
        variant = Variant(name, folder, changes, resolve(base | settings), learner, options, seeds, {})
    except InputError as error:
        raise InputError(f"Variant {name!r}: {error}") from None
    if not variant.folder:
        raise InputError(f"The name of variant {name!r} needs a letter or a digit.")
    return variant


def _split_off_options(learner: str, changes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the changes that are the learner's own, without its name, and those of the config."""
    options = {key.partition(".")[2]: value for key, value in changes.items() if key.startswith(f"{learner}.")}
    return options, {key: value for key, value in changes.items() if not key.startswith(f"{learner}.")}


def with_settings(variant: Variant, more: dict[str, Any]) -> Variant:
    options, settings = _split_off_options(variant.learner, more)
    config = resolve(variant.config.given | settings, variant.config.imported_kinds, variant.config.inherited)
    return dataclasses.replace(
        variant, changes=variant.changes | more, config=config, options=variant.options | options
    )


def _add_searches(variants: dict[str, Variant], keys: ExperimentKeys, usual: dict[str, Any]) -> dict[str, Variant]:
    """Returns the variants to tune, each with the keys of its learner that it does not set itself."""
    space = checked_space(keys.search, usual)
    tuned = {}
    for name, variant in variants.items():
        search = {
            key: values
            for key, values in space.items()
            if _find_learner({key: values}) == variant.learner and key not in variant.changes
        }
        if search and name not in keys.untuned:
            tuned[name] = dataclasses.replace(variant, search=search)
    for key, values in space.items():
        takers = [variant for variant in tuned.values() if key in variant.search]
        if not takers:
            raise InputError(f"No variant would be tuned on {key}: each sets it, is `untuned`, or has another learner.")
        for variant, value in itertools.product(takers, extremes(values)):
            try:
                with_settings(variant, {key: value})
            except InputError as error:
                raise InputError(f"`search[{key!r}]`, for variant {variant.name!r}: {error}") from None
    return tuned


def _parse_contrast(item: Any, variants: Iterable[str]) -> Contrast:
    if not isinstance(item, list | tuple) or len(item) not in (3, 4) or item[0] == item[1]:
        raise InputError(f"`primary` lists {item!r}. An item is (variant, another, task) or that and a metric.")
    for name in item[:2]:
        check_choice("A variant in `primary`", name, variants)
    contrast = Contrast(*item)
    check_choice("A metric in `primary`", contrast.metric, METRICS)
    return contrast

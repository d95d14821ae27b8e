"""The config keys that can have no effect, given the other keys and the description. A user may not set those."""

from collections.abc import Iterable, Iterator, Mapping

from hetero_mmoe.config import BUILT_IN, Config, Unset, as_dict, flatten
from hetero_mmoe.data.description import Description
from hetero_mmoe.errors import InputError

Rule = tuple[bool, str, str]
"""Whether it holds, the keys that it makes idle, and why. A key that ends in a dot stands for all under it."""

_OF_ATTENTION = "model.attention model.latents model.kv_rank"
_OF_TRANSFORMER = f"{_OF_ATTENTION} model.blocks model.heads"
_OF_ENCODER = f"{_OF_TRANSFORMER} model.ffn model.match_flags model.null_slot model.target_aware model.recency"
_OF_TIMELINES = "data.history_length train.length_classes"
_OF_STATE = "model.window model.counted_values train.segment_rows"
_OF_HISTORY = "model.encoder model.aggregates model.window_aggregates model.next_item_score"
_OF_MIXTURE = "model.mixture model.experts model.tables model.expert_width model.tower train.decorrelation"
_OF_RANKER = (
    "model.mlp. model.dcn. model.cin. model.ple. model.fm model.exact_values model.match_flags model.target_aware "
    "model.window_aggregates model.next_item_score model.kv_rank train.loss train.task_weights. "
    "train.length_classes train.segment_rows"
)
_OF_TABLES = "model.embedding. train.table_learning_rate train.table_l2 train.restart_tables train.shard_tables"
_SWITCHED_OFF = (False, "none", None)  # and 0. To switch off a part that is absent asks for what the user gets


def find_idle_keys(config: Config, description: Description, is_warm_start: bool = False) -> dict[str, str]:
    """Returns each key that can have no effect, with the reason."""
    rules = list(_common_rules(config, description, is_warm_start))
    rules += _next_item_rules(config) if description.next_item else _ranker_rules(config, description)
    read_by_users_kinds = {f"model.{key}" for kind in config.model.outside for key in kind.cls.shared_keys}
    idle: dict[str, str] = {}
    for holds, names, reason in rules:
        for key in flatten(as_dict(config)).keys() - read_by_users_kinds if holds else ():
            if any(key.startswith(name) if name.endswith(".") else key == name for name in names.split()):
                idle.setdefault(key, reason)
    return idle


def _common_rules(config: Config, description: Description, is_warm_start: bool) -> Iterator[Rule]:
    kinds = {kind for name, kind in description.kinds.items() if name not in config.data.exclude}
    yield not config.data.select.k, "data.select.method data.select.task", "data.select.k is 0"
    yield not is_warm_start, "train.warm_rate", "this is no warm start"
    yield not (kinds & {"id", "ids"} or description.history), _OF_TABLES, "the model has no `id` or `ids` feature"
    yield "ids" not in kinds, "data.max_ids", "the model has no `ids` feature"
    yield config.model.embedding.buckets > 0, "model.embedding.megabytes", "model.embedding.buckets lifts the budget"


def _next_item_rules(config: Config) -> Iterator[Rule]:
    yield True, f"{_OF_MIXTURE} {_OF_RANKER}", "it is for rankers, and the task is `next_item`"
    yield config.model.attention == "mha", "model.latents model.blocks", "with model.attention=mha there are no latents"


def _ranker_rules(config: Config, description: Description) -> Iterator[Rule]:
    model = config.model
    of_encoder = f"{_OF_ENCODER} {_OF_STATE}"
    yield True, "model.reads train.negatives", "it is for a description whose only task is `next_item`"
    yield not description.history, f"{_OF_HISTORY} {_OF_TIMELINES} {of_encoder}", "the description has no `history`"
    of_events = f"model.encoder model.window_aggregates train.length_classes {of_encoder}"
    yield not config.data.history_length, of_events, "data.history_length is 0"
    yield model.encoder == "none", of_encoder, "model.encoder is none"
    yield not model.reads_history, _OF_TIMELINES, "model.encoder is none"
    yield not model.keeps_state, "model.counted_values train.segment_rows", "it needs model.encoder=streaming"
    yield not model.aggregates, "model.counted_values", "model.aggregates is false"
    yield not model.target_aware, "model.match_flags", "model.target_aware is false"
    if model.encoder in BUILT_IN["encoder"]:  # a user's own may read any key
        yield not model.keeps_state, "model.window", "it needs model.encoder=streaming"
        yield model.encoder in ("din", "mean"), _OF_TRANSFORMER, f"model.encoder={model.encoder} has no attention"
        yield model.encoder == "din", "model.null_slot", "model.encoder=din has no softmax"
        yield model.encoder == "joint" and not model.blocks, f"{_OF_ATTENTION} model.ffn", "model.blocks is 0"
        yield model.attention != "mla", "model.latents", "it needs model.attention=mla"
        yield model.attention != "mha_lowrank", "model.kv_rank", "it needs model.attention=mha_lowrank"
    for kind in BUILT_IN["expert"]:
        yield kind not in model.gated_experts, f"model.{kind}.", f"model.experts has no {kind}"
    yield model.mixture != "ple", "model.ple.", "it needs model.mixture=ple"
    has_one_expert = len(model.gated_experts) == 1 and model.tables != "task"
    yield has_one_expert, "train.decorrelation model.tables", "there is only one expert"
    yield not any(task.given for task in description.tasks), "train.loss", "no task is `given` another"
    numbers = {name for name, kind in description.features.items() if kind == "number"} - {*config.data.exclude}
    yield not numbers, "model.exact_values", "the model has no `number` feature"


def find_set_keys(config: Config, defaults: Config) -> list[str]:
    """Returns the keys whose values are not those of `defaults`, or are given where the data could have chosen."""
    usual = flatten(as_dict(defaults))
    return [
        key
        for key, value in flatten(as_dict(config)).items()
        if value != usual.get(key) or (isinstance(usual.get(key), Unset) and not isinstance(value, Unset))
    ]


def refuse_idle_keys(keys: Iterable[str], config: Config, idle: Mapping[str, str], where: str = "") -> None:
    """Refuses those of the user's `keys` that are `idle`, or that belong to a kind which the model lacks."""
    values = flatten(as_dict(config))
    by_reason: dict[str, list[str]] = {}
    for key in dict.fromkeys(keys):
        if key not in values:
            by_reason.setdefault(f"the model has no {key.split('.')[1]}", []).append(key)
        elif key in idle and values[key] not in _SWITCHED_OFF:
            by_reason.setdefault(idle[key], []).append(key)
    if by_reason:
        findings = [f"{', '.join(names)} can have no effect, since {reason}" for reason, names in by_reason.items()]
        raise InputError(f"{where}{'; '.join(findings)}. Leave out each of these keys.")

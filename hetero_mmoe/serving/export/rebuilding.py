"""Rebuilds an export's functions from the model's code, its config and the paths of its weights."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from hetero_mmoe import imports
from hetero_mmoe.batch import Batch, Impressions, Timelines
from hetero_mmoe.config import Config
from hetero_mmoe.errors import InputError
from hetero_mmoe.model.ranker import Ranker
from hetero_mmoe.next_item.batch import NextItemBatch, example_batch
from hetero_mmoe.next_item.model import build_model
from hetero_mmoe.next_item.top_items import REPEAT_WEIGHTS, TRANSITION_WEIGHTS
from hetero_mmoe.serving.cells import COUNTS, make_blank_candidate
from hetero_mmoe.serving.export import CODE_FOLDER
from hetero_mmoe.serving.export.exported_model import ExportedModel
from hetero_mmoe.serving.export.inferred_config import infer_configs
from hetero_mmoe.serving.model_functions import ModelFunctions, RankerFunctions
from hetero_mmoe.serving.recommender.live import NextItemFunctions
from hetero_mmoe.serving.runtime import Function
from hetero_mmoe.storage.changes import list_code_changes
from hetero_mmoe.storage.migrations import read_saved_config


def rebuild_functions(model: ExportedModel) -> dict[str, Function]:
    """Returns a function for each of the model's programs."""
    if model.saved and model.weight_paths:
        functions = _build_functions(model, _read_config(model, model.saved), model.weight_paths)
    else:
        functions = _infer_functions(model)
    return functions.jit(model.programs)


def _read_config(model: ExportedModel, saved: dict[str, Any]) -> Config:
    """Runs the export's copy of the user's files. Its errors finish a sentence of `ExportedFunctions`."""
    saved = saved | {"fitted": model.fitted.to_json()}  # which the migrations read, as in a run.json
    kinds = imports.load_saved(saved["imports"], model.path / CODE_FOLDER)
    try:
        config = read_saved_config(saved, kinds)
    except InputError:
        if not saved["kinds"]:
            raise
        raise InputError(f"that needs your {' and '.join(saved['kinds'])}, registered before `load`.") from None
    changes = list_code_changes(saved, config, lambda: kinds)
    if changes:
        raise InputError(f"{changes[0]}.")
    return config


def _build_functions(model: ExportedModel, config: Config, weight_paths: Sequence[str]) -> ModelFunctions:
    if model.is_ranker:
        ranker = Ranker(model.fitted.fields, model.tasks, config.model)
        return RankerFunctions(ranker, weight_paths, model.blank_event)
    return NextItemFunctions(build_model(config, model.fitted), weight_paths, model.blank_event)


def _infer_functions(model: ExportedModel) -> ModelFunctions:
    """Returns the functions of an export from before format 4, if exactly one config gives arrays of its shapes."""
    configs = [model.config] if model.config else infer_configs(model)
    matches = []
    for config in configs:
        weight_paths = _match_weights(model, _build_functions(model, config, weight_paths=()))
        if weight_paths:
            matches.append(_build_functions(model, config, weight_paths))
    if not matches:
        raise InputError("it is too old to hold its config or your own code, and no built-in model fits it.")
    if len(matches) > 1:
        raise InputError("it is too old to hold its config, and several models fit it.")
    return matches[0]


def _match_weights(model: ExportedModel, functions: ModelFunctions) -> list[str] | None:
    """Returns the paths of the export's weights, or None if these functions take arrays of other shapes."""
    state_shapes = [array.shape for array in functions.initial_encoder_state]
    if state_shapes != [array.shape for array in model.initial_encoder_state]:
        return None
    variables = jax.eval_shape(lambda: functions.model.init(jax.random.key(0), _make_example(model)))
    layer_shapes = {path: array.shape for path, array in flatten_dict(variables["params"], sep="/").items()}
    paths = sorted([*layer_shapes, *_list_paths_beside_the_layers(model)])
    if len(paths) != len(model.weights):
        return None
    stored_shapes = dict(zip(paths, model.weight_shapes, strict=True))
    if any(stored_shapes[path] != shape for path, shape in layer_shapes.items()):
        return None
    return paths


def _list_paths_beside_the_layers(model: ExportedModel) -> list[str]:
    """Returns the paths of the weights that training added to Flax's."""
    if model.is_ranker:
        return [f"training_only/{number}/bias" for number in range(len(model.fitted.training_only))]
    paths = []
    if model.config:
        paths += ["anchors/items", "anchors/log_draws", "anchors/users"]
    if model.catalogue and model.catalogue.items.repeat_weights is not None:
        paths.append(REPEAT_WEIGHTS)
    if model.catalogue and model.catalogue.items.transition_weights is not None:
        paths.append(TRANSITION_WEIGHTS)
    return paths


def _make_example(model: ExportedModel) -> Batch | NextItemBatch:
    """Returns a batch of one blank candidate, after one blank event if the model reads events."""
    events = {name: cells[None] for name, cells in model.blank_event.items()}
    length = 1 if events else 0
    timelines = Timelines(events, np.zeros((1, length, 2), np.int32))
    candidate = make_blank_candidate(model.fitted)
    if not model.is_ranker:
        return example_batch(timelines, candidate)
    counts = candidate.pop(COUNTS, None)
    zero = np.zeros(1, np.int32)
    return Batch(timelines, Impressions(candidate, np.zeros((1, 2), np.int32), zero, zero, counts))

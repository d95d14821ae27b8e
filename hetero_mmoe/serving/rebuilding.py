"""Rebuilds an export's functions from the model's code, its config and the paths of its weights."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from hetero_mmoe import compiling, imports
from hetero_mmoe.batch import Batch, Impressions, Passes, Timelines
from hetero_mmoe.config import Config
from hetero_mmoe.errors import InputError
from hetero_mmoe.model.ranker import Ranker
from hetero_mmoe.next_item.log_encoder import recommender
from hetero_mmoe.next_item.top_items import REPEAT_WEIGHTS, TRANSITION_WEIGHTS
from hetero_mmoe.serving.engine import COUNTS
from hetero_mmoe.serving.exported_model import CODE, ExportedModel
from hetero_mmoe.serving.inferred_config import candidate_configs
from hetero_mmoe.serving.model_functions import ModelFunctions, NextItemFunctions, RankerFunctions
from hetero_mmoe.serving.requests import blank_candidates
from hetero_mmoe.serving.signatures import split_name
from hetero_mmoe.storage.migrations import saved_config
from hetero_mmoe.storage.workdir import config_changes


def rebuild_functions(model: ExportedModel) -> dict[str, Callable[..., Any]]:
    """Returns a function for each of the model's programs. One function serves all sizes, such as `score_64`."""
    if model.run and model.paths:
        functions = _model_functions(model, _stored_config(model, model.run), model.paths)
    else:
        functions = _inferred_functions(model)
    methods = {name: split_name(name)[0] for name in model.programs}
    compiled = {method: compiling.jit(getattr(functions, method)) for method in set(methods.values())}
    return {name: compiled[method] for name, method in methods.items()}


def _stored_config(model: ExportedModel, run: dict[str, Any]) -> Config:
    kinds = imports.load_saved(run["imports"], model.path / CODE)
    try:
        config = saved_config(run, kinds)
    except InputError:
        if not run["kinds"]:
            raise
        raise InputError(f"that needs your {' and '.join(run['kinds'])}, registered before `load`.") from None
    changes = config_changes(run, config)
    if changes:
        raise InputError(f"{changes[0]}.")
    return config


def _model_functions(model: ExportedModel, config: Config, paths: Sequence[str]) -> ModelFunctions:
    if model.tasks:
        return RankerFunctions(Ranker(model.fitted.fields, model.tasks, config.model), paths, model.no_events)
    return NextItemFunctions(recommender(config, model.fitted), paths, model.no_events)


def _inferred_functions(model: ExportedModel) -> ModelFunctions:
    """Returns the functions of an export from before format 4, if exactly one config gives arrays of its shapes."""
    fitting = []
    for config in [model.config] if model.config else candidate_configs(model):
        unnamed = _model_functions(model, config, ())
        paths = _fitting_paths(model, unnamed)
        if paths:
            fitting.append(_model_functions(model, config, paths))
    if not fitting:
        raise InputError("it is too old to hold its config or your own code, and no built-in model fits it.")
    if len(fitting) > 1:
        raise InputError("it is too old to hold its config, and several models fit it.")
    return fitting[0]


def _fitting_paths(model: ExportedModel, functions: ModelFunctions) -> list[str] | None:
    """Returns the paths of the export's weights, or None if these functions take other arrays."""
    if [array.shape for array in functions.blank] != [array.shape for array in model.blank]:
        return None
    variables = jax.eval_shape(lambda: functions.model.init(jax.random.key(0), _example(model)))
    shapes = {path: array.shape for path, array in flatten_dict(variables["params"], sep="/").items()}
    paths = sorted([*shapes, *_paths_beside_the_layers(model)])
    if len(paths) != len(model.shapes):
        return None
    stored = dict(zip(paths, model.shapes, strict=True))
    return paths if shapes.items() <= stored.items() else None


def _paths_beside_the_layers(model: ExportedModel) -> list[str]:
    """Returns the paths of the weights that training added to Flax's."""
    paths = [f"training_only/{i}/bias" for i in range(len(model.fitted.training_only))] if model.tasks else []
    if model.config:
        paths += ["anchors/items", "anchors/log_draws", "anchors/users"]
    if model.items and model.items.weights is not None:
        paths.append(REPEAT_WEIGHTS)
    if model.items and model.items.transition_weights is not None:
        paths.append(TRANSITION_WEIGHTS)
    return paths


def _example(model: ExportedModel) -> Batch | Passes:
    """Returns a batch of one blank candidate, after one blank event if the model reads events."""
    events = {name: cell[None] for name, cell in model.no_events.items()}
    timelines = Timelines(events, np.zeros((1, 1 if events else 0, 2), np.int32))
    candidate = blank_candidates(model.fitted)
    zero = np.zeros(1, np.int32)
    if not model.tasks:
        return Passes(timelines, zero[None], candidate)
    return Batch(timelines, Impressions(candidate, np.zeros((1, 2), np.int32), zero, zero, candidate.get(COUNTS)))

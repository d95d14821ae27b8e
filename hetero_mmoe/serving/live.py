"""The engine and the featuriser of a workdir, straight from the Flax model."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import xxhash

from hetero_mmoe import compiling
from hetero_mmoe.activity import doing
from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.batching.cells import device_cells
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.fitted import Fitted, slot
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer
from hetero_mmoe.next_item.log_encoder import recommender
from hetero_mmoe.next_item.pretraining import open_next_item_run, pretraining_of
from hetero_mmoe.scoring.scorer import ranker
from hetero_mmoe.serving.engine import Cells, Engine
from hetero_mmoe.serving.model_functions import ModelFunctions, NextItemFunctions, RankerFunctions
from hetero_mmoe.serving.requests import Featuriser, ids_fields
from hetero_mmoe.storage.saved_model import Params, best_model
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir, open_workdir


def open_live(path: Path) -> tuple[Engine, Featuriser]:
    return live(open_workdir(path), best_model(path))


@doing("Setting up the model")
def live(workdir: Workdir, params: Params) -> tuple[Engine, Featuriser]:
    store, config, fitted = workdir.store, workdir.config, workdir.fitted
    engine = _next_item(workdir, config, fitted, params) if store.description.next_item else _ranker(workdir, params)
    if pretraining := pretraining_of(fitted):
        own = best_model(workdir.path / NEXT_ITEM)
        engine = dataclasses.replace(engine, next_item=_next_item(workdir, pretraining.config, pretraining.fitted, own))
        params = params | {f"{NEXT_ITEM}/{path}": array for path, array in own.items()}
    featuriser = Featuriser(store.description, fitted, store.sides, store.pools, config.data.max_ids, store)
    return dataclasses.replace(engine, identity=_identity(workdir, params)), featuriser


def _ranker(workdir: Workdir, params: Params) -> Engine:
    config = workdir.config
    reads_events = Batcher(workdir.store, workdir.fitted, config).length > 0
    no_events = _no_events(workdir, workdir.fitted) if reads_events else {}
    functions = RankerFunctions(ranker(workdir), sorted(params), no_events)
    return dataclasses.replace(
        _engine(functions, config, workdir.fitted, params),
        score=compiling.jit(functions.score),
        history_length=config.data.history_length if functions.reads_timeline else 0,
    )


def _next_item(workdir: Workdir, config: Config, fitted: Fitted, params: Params) -> Engine:
    """Returns the engine of the workdir's next-item model, whose `config`, `fitted` and `params` those are."""
    functions = NextItemFunctions(recommender(config, fitted), sorted(params), _no_events(workdir, fitted))
    engine = _engine(functions, config, fitted, params)
    if workdir.fitted.reads_next_item_scores:
        engine = dataclasses.replace(engine, score=compiling.jit(functions.score))
    if not workdir.store.description.recommends:
        return engine
    run = open_next_item_run(workdir)
    items = CatalogueScorer(run, dataclasses.replace(run.store, catalogue=run.store.recommended)).items(params, LATEST)
    return dataclasses.replace(
        engine,
        user_vector=compiling.jit(functions.user_vector),
        item_vectors=compiling.jit(functions.item_vectors),
        items=items,
        item_names=run.store.texts(items.ids),
    )


def _engine(functions: ModelFunctions, config: Config, fitted: Fitted, params: Params) -> Engine:
    """Returns an engine that takes in events, and scores nothing yet."""
    return Engine(
        identity=b"",
        params=jax.device_put([params[path] for path in functions.paths]),
        score=None,
        advance=compiling.jit(functions.advance) if functions.blank else None,
        blank=functions.blank,
        no_events=functions.no_events,
        history_length=0,
        ids_fields=ids_fields(fitted),
        max_ids=config.data.max_ids,
        config=config,
        paths=functions.paths,
    )


def _no_events(workdir: Workdir, fitted: Fitted) -> Cells:
    """Returns the cells of the store's first event, which is blank."""
    store = workdir.store
    return {
        field.name: device_cells(
            store, fitted, field, store.events[slot(store, field)][:1], workdir.config.data.max_ids
        )
        for field in fitted.fields
        if field.on_event
    }


def _identity(workdir: Workdir, params: Params) -> bytes:
    """Saved states depend on this. So it leaves out the config as a whole, to which later releases add keys."""
    fields = [dataclasses.astuple(field)[:2] for field in workdir.fitted.fields]
    sizes = workdir.config.model.window, workdir.config.data.max_ids, *workdir.fitted.capacities.values()
    digest = xxhash.xxh3_128(json.dumps([workdir.store.manifest["fingerprint"], fields, sizes]).encode())
    for path in sorted(params):
        digest.update(path.encode())
        digest.update(np.ascontiguousarray(params[path], "<f4").data)
    return digest.digest()

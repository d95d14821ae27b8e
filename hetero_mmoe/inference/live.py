"""The engine and the featuriser of a workdir, straight from the Flax model."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from flax.traverse_util import unflatten_dict

from hetero_mmoe import compiling
from hetero_mmoe.activity import doing
from hetero_mmoe.batch import Batch, Impressions, Timelines
from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.batching.cells import device_cells
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.fitted import Fitted, slot
from hetero_mmoe.data.pretraining import pretraining_of
from hetero_mmoe.inference.engine import COUNTS, Cells, Engine
from hetero_mmoe.inference.item_scoring import CatalogueScorer
from hetero_mmoe.inference.log_encoder import recommender
from hetero_mmoe.inference.requests import Featuriser, ids_fields
from hetero_mmoe.inference.scoring import ranker
from hetero_mmoe.model import quadratic
from hetero_mmoe.model.recommender import next_item_scores
from hetero_mmoe.saved_model import Params, best_model
from hetero_mmoe.workdir import NEXT_ITEM, Workdir, open_workdir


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


class _Functions:
    """What the engines of both kinds of model have: the parameters as a list, and a memory that events advance."""

    def __init__(
        self, workdir: Workdir, model: Any, fitted: Fitted, params: Params, length: int, streams: bool
    ) -> None:
        store, self._model, self._paths, self._params = workdir.store, model, sorted(params), params
        self._max_ids, self._ids_fields = workdir.config.data.max_ids, ids_fields(fitted)
        self._no_events = {
            field.name: device_cells(
                store, fitted, field, store.events[slot(store, field)][:1], workdir.config.data.max_ids
            )
            for field in model.fields
            if field.on_event and length
        }
        nothing = _one(Timelines(self._no_events, np.zeros((1, 2))))
        self._blank, self._structure = jax.tree.flatten(model.blank_memory(nothing) if streams else ())

    def bound(self, arrays: list[jax.Array]) -> Any:
        return self._model.bind({"params": unflatten_dict(dict(zip(self._paths, arrays, strict=True)), sep="/")})

    def memory(self, arrays: Any) -> Any:
        return jax.tree.unflatten(self._structure, arrays)

    def engine(self, score: Any, history_length: int = 0) -> Engine:
        def advance(arrays: list[jax.Array], memory: Any, fields: Cells, times: jax.Array, count: jax.Array) -> Any:
            timelines, cut = _one(Timelines(fields, times)), (jnp.zeros(1, jnp.int32), count[None])
            return tuple(jax.tree.leaves(self.bound(arrays).remember(timelines, *cut, self.memory(memory))))

        return Engine(
            identity=b"",
            params=jax.device_put([self._params[path] for path in self._paths]),
            score=score and compiling.jit(score),
            advance=compiling.jit(advance) if self._blank else None,
            blank=tuple(map(np.asarray, self._blank)),
            no_events=self._no_events,
            history_length=history_length,
            ids_fields=self._ids_fields,
            max_ids=self._max_ids,
        )


def _ranker(workdir: Workdir, params: Params) -> Engine:
    batcher = Batcher(workdir.store, workdir.fitted, workdir.config)
    functions = _Functions(workdir, ranker(workdir), workdir.fitted, params, batcher.length, batcher.streams)
    reads_timeline = batcher.length > 0 and not batcher.streams

    def score(arrays: list[jax.Array], past: Any, fields: Cells, time: jax.Array) -> jax.Array:
        """Mapped over the candidates, so that whatever does not depend on them is computed once."""
        cells, times, count = past if reads_timeline else ({}, np.zeros((0, 2), np.int32), 0)
        memory = functions.memory(past) if batcher.streams else None

        def one(candidate: Any) -> jax.Array:
            batch = Batch(
                Timelines(cells, times), Impressions(candidate, time, jnp.int32(0), count, candidate.get(COUNTS))
            )
            model, batch = functions.bound(arrays), _one(batch)
            return model.predict(model.encode(batch, model.embed(batch), memory)).logits[0]

        with quadratic.portable():
            return jax.vmap(one)(fields)

    return functions.engine(score, workdir.config.data.history_length if reads_timeline else 0)


def _next_item(workdir: Workdir, config: Config, fitted: Fitted, params: Params) -> Engine:
    """Returns the engine of the workdir's next-item model, whose `config`, `fitted` and `params` those are."""
    functions = _Functions(workdir, recommender(config, fitted), fitted, params, config.data.history_length, True)

    def user_vector(arrays: list[jax.Array], past: Any) -> jax.Array:
        memory = functions.memory(past)
        return functions.bound(arrays).users(memory.tokens, memory.time)

    def score(arrays: list[jax.Array], past: Any, fields: Cells, _: jax.Array) -> jax.Array:
        model = functions.bound(arrays)
        return next_item_scores(user_vector(arrays, past), model.items(fields), model.variables["params"]["anchors"])

    engine = functions.engine(score if workdir.fitted.reads_next_item_scores else None)
    if not workdir.store.description.recommends:
        return engine
    run = workdir.next_item_run()
    items = CatalogueScorer(run, dataclasses.replace(run.store, catalogue=run.store.recommended)).items(params, LATEST)
    return dataclasses.replace(
        engine,
        user_vector=compiling.jit(user_vector),
        item_vectors=compiling.jit(lambda arrays, fields: functions.bound(arrays).items(fields)),
        items=items,
        item_names=run.store.texts(items.ids),
    )


def _one(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


def _identity(workdir: Workdir, params: Params) -> bytes:
    """Saved states depend on this. So it leaves out the config as a whole, to which later releases add keys."""
    fields = [dataclasses.astuple(field)[:2] for field in workdir.fitted.fields]
    sizes = workdir.config.model.window, workdir.config.data.max_ids, *workdir.fitted.capacities.values()
    digest = xxhash.xxh3_128(json.dumps([workdir.store.manifest["fingerprint"], fields, sizes]).encode())
    for path in sorted(params):
        digest.update(path.encode())
        digest.update(np.ascontiguousarray(params[path], "<f4").data)
    return digest.digest()

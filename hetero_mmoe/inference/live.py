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
from hetero_mmoe.batch import Batch, Impressions, Timelines
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.batching.cells import device_cells
from hetero_mmoe.data.fitted import slot
from hetero_mmoe.inference.engine import COUNTS, Cells, Engine
from hetero_mmoe.inference.item_scoring import LATEST, CatalogueScorer
from hetero_mmoe.inference.requests import Featuriser
from hetero_mmoe.inference.scoring import ranker
from hetero_mmoe.saved_model import Params, best_model
from hetero_mmoe.workdir import Workdir, open_workdir


def open_live(path: Path) -> tuple[Engine, Featuriser]:
    return live(open_workdir(path), best_model(path))


def live(workdir: Workdir, params: Params) -> tuple[Engine, Featuriser]:
    store, config, paths = workdir.store, workdir.config, sorted(params)
    scorer = CatalogueScorer(workdir, store) if store.description.next_item else None
    model, batcher = scorer.model if scorer else ranker(workdir), Batcher(store, workdir.fitted, config)
    streams = batcher.streams or scorer is not None
    reads_timeline = batcher.length > 0 and not streams
    no_events = {
        field.name: device_cells(
            store, workdir.fitted, field, store.events[slot(store, field)][:1], config.data.max_ids
        )
        for field in model.fields
        if field.on_event and batcher.length
    }

    def bound(arrays: list[jax.Array]) -> Any:
        return model.bind({"params": unflatten_dict(dict(zip(paths, arrays, strict=True)), sep="/")})

    def score(arrays: list[jax.Array], past: Any, fields: Cells, time: jax.Array) -> jax.Array:
        """Mapped over the candidates, so that whatever does not depend on them is computed once."""
        cells, times, count = past if reads_timeline else ({}, np.zeros((0, 2), np.int32), 0)
        memory = jax.tree.unflatten(structure, past) if streams else None

        def one(candidate: Any) -> jax.Array:
            batch = Batch(
                Timelines(cells, times), Impressions(candidate, time, jnp.int32(0), count, candidate.get(COUNTS))
            )
            own, batch = bound(arrays), _one(batch)
            return own.predict(own.encode(batch, own.embed(batch), memory)).logits[0]

        return jax.vmap(one)(fields)

    def user_vector(arrays: list[jax.Array], past: Any) -> jax.Array:
        memory = jax.tree.unflatten(structure, past)
        return bound(arrays).users(memory.tokens, memory.time)[0]

    def advance(arrays: list[jax.Array], memory: Any, fields: Cells, times: jax.Array, count: jax.Array) -> Any:
        cut, earlier = (jnp.zeros(1, jnp.int32), count[None]), jax.tree.unflatten(structure, memory)
        return tuple(jax.tree.leaves(bound(arrays).remember(_one(Timelines(fields, times)), *cut, earlier)))

    nothing = _one(Timelines(no_events, np.zeros((1, 2))))
    blank, structure = jax.tree.flatten(model.blank_memory(nothing) if streams else ())
    identity, params = _identity(workdir, params), jax.device_put(params)
    engine = Engine(
        identity=identity,
        params=[params[path] for path in paths],
        score=jax.jit(user_vector if scorer else score, compiler_options=compiling.options()),
        advance=jax.jit(advance, compiler_options=compiling.options()) if streams else None,
        blank=tuple(map(np.asarray, blank)),
        no_events=no_events,
        history_length=config.data.history_length if reads_timeline else 0,
        items=scorer.items(params, LATEST) if scorer else None,
        item_names=store.texts(store.catalogue) if scorer else None,
    )
    return engine, Featuriser(store.description, workdir.fitted, store.sides, store.pools, config.data.max_ids)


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

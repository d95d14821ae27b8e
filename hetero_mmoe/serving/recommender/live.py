"""The `ServedRecommender` of a workdir, whose functions come straight from the Flax model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import Array, Float

from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.next_item.anchors import ANCHORS, compute_next_item_scores
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer
from hetero_mmoe.next_item.model import Recommender, build_model
from hetero_mmoe.next_item.pretraining import open_next_item_workdir
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.serving.model_functions import ModelFunctions, Weights
from hetero_mmoe.serving.recommender.catalogue import ServedCatalogue
from hetero_mmoe.serving.recommender.served import ServedRecommender
from hetero_mmoe.storage.saved_model import Params, load_best_model
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir


class NextItemFunctions(ModelFunctions):
    def __init__(self, model: Recommender, weight_paths: Sequence[str], blank_event: Cells) -> None:
        super().__init__(model, weight_paths, blank_event, keeps_state=True)

    def user_vector(self, weights: Weights, history: Any) -> Float[Array, "1 width"]:
        return self.bind(weights).user_vectors(self.unflatten_state(history))

    def item_vectors(self, weights: Weights, items: Cells) -> Float[Array, "items width"]:
        return self.bind(weights).item_vectors(items)

    def score(self, weights: Weights, history: Any, candidates: Cells, _: jax.Array) -> Float[Array, "candidates 2"]:
        """Returns the scores that a ranker reads. They do not depend on the request's time."""
        anchors = self.bind(weights).variables["params"][ANCHORS]
        return compute_next_item_scores(
            self.user_vector(weights, history), self.item_vectors(weights, candidates), anchors
        )


def build_recommender(workdir: Workdir, featuriser: Featuriser, params: Params) -> tuple[ServedRecommender, Params]:
    """Returns the workdir's next-item model, and the parameters that it has beyond the workdir's own `params`.

    It has those if a ranker trained it first. They are then in a folder of their own, which starts their paths.
    """
    networks = featuriser.networks
    assert networks.next_item is not None
    config = networks.next_item_config or workdir.config
    further_params = {}
    if networks.ranker:
        params = load_best_model(workdir.path / NEXT_ITEM)
        further_params = {f"{NEXT_ITEM}/{path}": array for path, array in params.items()}

    methods = []
    catalogue = None
    if networks.computed:
        methods.append("score")
    if workdir.store.description.recommends:
        methods += ["user_vector", "item_vectors"]
        catalogue = _build_catalogue(open_next_item_workdir(workdir), params)

    model = build_model(config, networks.next_item)
    functions = NextItemFunctions(model, sorted(params), featuriser.make_blank_event(networks.next_item))
    runtime = functions.build_runtime(methods, params, networks.next_item, config)
    return ServedRecommender(runtime, catalogue), further_params


def _build_catalogue(workdir: Workdir, params: Params) -> ServedCatalogue:
    store = dataclasses.replace(workdir.store, catalogue=workdir.store.recommended)
    items = CatalogueScorer(workdir, store).embed_catalogue(params, LATEST)
    return ServedCatalogue(items, workdir.store.texts(items.ids), workdir.store.delisted)

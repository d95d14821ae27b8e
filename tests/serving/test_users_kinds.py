"""Serving knows nothing of a particular encoder or mixture, so a user's own are served like the built-in ones."""

import shutil

import jax
import numpy as np
import pytest

from hetero_mmoe import serving
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import Ranker
from hetero_mmoe.service.rebuild import rebuild
from hetero_mmoe.serving.export.writer import export_function, write_export
from tests.other_jax import refuse
from tests.services import in_a_thread, scores
from tests.serving.conftest import trained_on
from tests.serving.shop import DELAY, numbers

LAYERS = """
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from hetero_mmoe.model import (
    Mixture, TimelineEncoder, masked_softmax, register_encoder, register_mixture, seconds_between, select_top_k
)


@struct.dataclass
class Tally:
    any_event: jax.Array
    count: jax.Array
    latest: dict
    total: jax.Array


@register_encoder("tally")
class TallyEncoder(TimelineEncoder):
    keeps_state: ClassVar = True

    @nn.nowrap
    def initial_state(self, timelines):
        users, width = len(timelines.time), self.config.width
        latest = {"time": jnp.zeros((users, 2), jnp.int32), "price": jnp.zeros(users, jnp.bfloat16)}
        return Tally(jnp.zeros(users, bool), jnp.zeros(users, jnp.int16), latest, jnp.zeros((users, width)))

    def update_state(self, state, timelines, embed, timeline, cutoff):
        state = jax.tree.map(lambda array: array[timeline], state)
        is_new = jnp.arange(timelines.time.shape[1])[None] < cutoff[:, None]
        last = (timeline, jnp.maximum(cutoff - 1, 0))
        price = jnp.nan_to_num(timelines.fields["price"][last]).astype(jnp.bfloat16)
        latest = {
            "time": jnp.where(is_new[:, :1], timelines.time[last], state.latest["time"]),
            "price": jnp.where(is_new[:, 0], price, state.latest["price"]),
        }
        total = state.total + jnp.where(is_new[..., None], embed()[timeline], 0).sum(axis=1)
        return Tally(state.any_event | is_new[:, 0], state.count + cutoff.astype(jnp.int16), latest, total)

    @nn.compact
    def read_state(self, state, candidates):
        age = jnp.where(state.any_event, jnp.log1p(seconds_between(state.latest["time"], candidates.time)), 0)
        numbers = jnp.stack([age / 10, state.latest["price"].astype(jnp.float32)], axis=1)
        mean = state.total / jnp.maximum(state.count, 1)[:, None]
        return jnp.stack([mean * candidates.summed, nn.Dense(self.config.width)(numbers)], axis=1), None


@register_encoder("search")
class SearchEncoder(TimelineEncoder):
    def __call__(self, candidates, timelines, embed):
        history = candidates.gather_history(timelines)
        shares_a_tag = history.cells["tags"][:, :, 0, 0] == candidates.cells["tags"][:, None, 0, 0]
        position = select_top_k(100.0 * shares_a_tag - history.distance, history.mask, 3)
        chosen = candidates.gather_history(timelines, position)
        weights = masked_softmax(-jnp.log1p(jnp.where(chosen.mask, chosen.age, 0)), chosen.mask, None)
        tokens = jnp.where(chosen.mask[..., None], embed(candidates.timeline[:, None], position), 0)
        return (weights[..., None] * tokens).sum(axis=1, keepdims=True), None


@register_mixture("summed")
class Summed(Mixture):
    @nn.compact
    def __call__(self, fields):
        fields = fields.reshape(len(fields), -1, fields.shape[-1])  # `len` refuses an export's symbol
        hidden = nn.Dropout(0.5, deterministic=False)(self.run_experts(fields).sum(axis=1))
        self.sow("losses", "size", 0.01 * jnp.square(hidden).mean())
        return nn.Dense(self.tasks, param_dtype=jnp.bfloat16)(nn.PReLU()(hidden)), None  # PReLU has a scalar parameter
"""
TRAINING = """
import optax

from hetero_mmoe.training import Loss, Optimizer, register_loss, register_optimizer
from hetero_mmoe.training.losses import conditional_loss


@register_loss("doubled")
class Doubled(Loss):
    def __call__(self, logits, targets, tasks):
        return 2 * conditional_loss(logits, targets, tasks)


@register_optimizer("sgd")
class Sgd(Optimizer):
    momentum: float = 0.9

    def build(self, learning_rate, weight_decay):
        return optax.sgd(learning_rate, self.momentum)
"""


@pytest.fixture(scope="module", params=["tally", pytest.param("search", marks=pytest.mark.slow)])
def model(request, shop, tmp_path_factory):
    """A workdir, its export, and what `predict` gives. The user's own files are gone."""
    folder = tmp_path_factory.mktemp("code")
    (folder / "layers.py").write_text(LAYERS)
    (folder / "training.py").write_text(TRAINING)
    settings = {
        "imports": f"{folder}/layers.py,{folder}/training.py",
        "model.encoder": request.param,
        "model.mixture": "summed",
        "model.experts": "mlp",
        "train.loss": "doubled",
        "train.optimizer": "sgd",
        "train.sgd.momentum": 0.5,
    }
    workdir, _, predicted = trained_on(shop, request.param, **settings)
    shutil.rmtree(folder)
    write_export(serving.load(workdir), folder)
    return workdir, folder, predicted


def assert_as_predict(server, shop, predicted):
    for row in range(0, 400, 80):
        rows, ads, context = shop.request(row)
        past = shop.past(context["user"])
        np.testing.assert_allclose(numbers(server.score(ads, context, **past)), predicted[rows], atol=1e-5)
        if server.ranker.keeps_state:
            state = server.update(server.new_state(), **past, before=context["time"] - DELAY - 600)
            state = server.load_state(state.to_bytes())
            state = server.update(state, **past, before=context["time"] - DELAY, late="skip")
            np.testing.assert_allclose(numbers(server.score(ads, context, state=state)), predicted[rows], atol=1e-5)


def test_a_workdir_gives_the_scores_of_predict(shop, model):
    workdir, _, predicted = model
    assert_as_predict(serving.load(workdir), shop, predicted)


def test_an_export_warns_once_of_a_mixture_that_needs_the_batch_size_as_a_number(model, tmp_path, caplog):
    server = serving.load(model[0])
    write_export(server, tmp_path / "export")
    assert caplog.text.count("in place of `len(x)`") == 1


@pytest.mark.parametrize("kind", [TypeError, KeyError])
def test_an_export_hides_no_other_error_of_a_mixture(model, monkeypatch, caplog, kind):
    runtime = serving.load(model[0]).ranker
    predict = Ranker.predict

    def predict_only_one_row(ranker, encoded):
        if jax.tree.leaves(encoded)[0].shape[0] != 1:
            raise kind("a bug")
        return predict(ranker, encoded)

    monkeypatch.setattr(Ranker, "predict", predict_only_one_row)
    with pytest.raises(kind, match="a bug"):
        export_function(runtime, list(runtime.functions)[-1])
    assert not caplog.text


@pytest.mark.parametrize("refused", [None, "its file"])
def test_an_export_gives_them_without_the_users_loss_and_optimizer(shop, model, monkeypatch, refused):
    _, export, predicted = model
    assert [path.name for path in export.glob("imports/*/*")] == ["layers.py"]
    if refused:
        refuse(monkeypatch, refused)
        monkeypatch.setattr("hetero_mmoe.serving.export.programs._rewrap", None)  # so that it must be rebuilt
    assert_as_predict(serving.load(export), shop, predicted)


def test_the_service_goes_on_from_the_states_in_its_database(shop, model, tmp_path):
    workdir, export, _ = model
    rebuild(workdir, str(tmp_path / "states.sqlite"), {}, print)
    _, ads, context = shop.request(0)
    context["time"] += 10**6
    event = context | {"time": context["time"] - 10**3, "item": 3, "action": "buy"}
    with in_a_thread(export, tmp_path / "states.sqlite") as client:
        client("/events", {"events": [event]})
        answer = client("/score", {"candidates": ads, "context": context})
        assert client.metric("states_rebuilt_total") == 0
    server = serving.load(workdir).count_items([event])
    expected = server.score(ads, context, events=[*shop.events, event], impressions=shop.ads)
    np.testing.assert_allclose(scores(answer), numbers(expected), atol=1e-5)


@pytest.mark.parametrize("model", ["tally"], indirect=True)
def test_a_state_that_changes_its_type_is_refused_before_it_is_stored(shop, model, monkeypatch):
    update_state = Ranker.update_state
    monkeypatch.setattr(Ranker, "update_state", lambda *given: jax.tree.map(lambda x: x + 0.5, update_state(*given)))
    server = serving.load(model[0])
    with pytest.raises(InputError, match=r"empty state is bool\[1\], .* it is float32\[1\], "):
        server.update(server.new_state(), shop.events[0])

"""An export opens whatever JAX is installed. tests/released does the same with the exports of earlier releases."""

import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from hetero_mmoe import registry, serving
from hetero_mmoe.config import resolve
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import Mlp
from hetero_mmoe.scoring.scorer import build_ranker
from hetero_mmoe.serving.export import inferred_config
from hetero_mmoe.serving.export.writer import write_export
from hetero_mmoe.serving.live import build_server
from hetero_mmoe.serving.loading import open_server
from hetero_mmoe.storage.workdir import Workdir
from tests.logs import START, prepared, shown
from tests.other_jax import REFUSALS, refuse, remove_config
from tests.runs import ROOT, TINY

PAST = [{"user": "u", "time": START + i, "item": f"i{i}", "tags": ["a"], "click": i % 2, "order": 0} for i in range(3)]
ADS = [{"user": "u", "time": START + 99, "item": item, "tags": ["a", "b"], "price": 1} for item in ("i1", "new")]
SMALL = TINY | {"data.history_length": 4, "model.encoder": "none", "model.experts": "mlp"}
LIKE_AN_MLP = """import flax.linen as nn
from hetero_mmoe.model import Expert, register_expert

@register_expert("smooth")
class Smooth(Expert):
    scale: float = 1.0

    @nn.compact
    def __call__(self, fields):
        return nn.tanh(self.scale * nn.Dense(8, name="layer_0")(fields.reshape(len(fields), -1)))
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rows = 400
    log = shown(rows, tags=["a|b", "c"] * 200, price=range(rows), order=[int(i % 4 == 1) for i in range(rows)])
    return prepared(
        tmp_path_factory.mktemp("log"),
        {"shown": log},
        features={"item": "id", "tags": "ids", "price": "number"},
        history={"delay": "1s"},
        calendar=[],
        tasks={"click": {"label": "click"}, "order": {"label": "order"}},
    )


def export_untrained(store, path, settings):
    """Exports a model with random weights, and returns its scores."""
    config = resolve(SMALL | settings)
    workdir = Workdir(store.path, config, fit(store, config), store)
    example = Batcher(store, workdir.fitted, config).gather_batch(np.zeros(1, int))
    shapes = flatten_dict(jax.eval_shape(build_ranker(workdir).init, jax.random.key(0), example)["params"], sep="/")
    random = np.random.default_rng(0)
    params = {name: random.normal(0, 0.4, like.shape).astype(np.float32) for name, like in shapes.items()}
    server = build_server(workdir, params)
    write_export(server, path)
    return scores(server)


def scores(server):
    return np.array(list(server.score(ADS, impressions=PAST).to_pydict().values()))


@pytest.fixture(scope="module")
def with_own_expert(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "smooth.py").write_text(LIKE_AN_MLP)
    settings = {"imports": str(folder / "smooth.py"), "model.experts": "smooth", "model.smooth.scale": 3}
    expected = export_untrained(store, folder / "export", settings)
    (folder / "smooth.py").unlink()
    return folder / "export", expected


@pytest.mark.parametrize("refused", REFUSALS)
def test_the_functions_are_rebuilt_from_the_config_and_the_users_saved_code(with_own_expert, monkeypatch, refused):
    export, expected = with_own_expert
    refuse(monkeypatch, refused)
    notices = []
    server = open_server(export, notify=notices.append)
    np.testing.assert_allclose(scores(server), expected, atol=1e-6)
    assert "so they were rebuilt" in notices[-1]


def test_the_users_code_is_not_run_while_jax_takes_the_functions(with_own_expert, tmp_path):
    export = shutil.copytree(with_own_expert[0], tmp_path / "export")
    np.testing.assert_allclose(scores(serving.load(export)), with_own_expert[1], atol=1e-6)
    assert str(export / "imports/0/smooth.py") not in registry.user_files
    assert str(with_own_expert[0].parent) not in (export / "export.json").read_text()


@pytest.mark.parametrize("name", ["score.jax", "params.0.bin", "imports/0/smooth.py"])
def test_damage_is_not_taken_for_a_refusal(with_own_expert, tmp_path, monkeypatch, name):
    export = shutil.copytree(with_own_expert[0], tmp_path / "export")
    (export / name).write_bytes((export / name).read_bytes()[:-1] + b"#")
    refuse(monkeypatch, "its file")
    with pytest.raises(InputError, match=f"{name} is missing or damaged"):
        serving.load(export)


def test_a_lack_of_memory_is_not_taken_for_a_refusal(with_own_expert, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

    monkeypatch.setattr(jax.export.Exported, "call", exhausted)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        scores(serving.load(with_own_expert[0]))


def test_an_old_exports_own_expert_is_not_taken_for_a_built_in_one(with_own_expert, tmp_path, monkeypatch):
    export = shutil.copytree(with_own_expert[0], tmp_path / "export")
    remove_config(export)
    refuse(monkeypatch, "its file")
    np.testing.assert_allclose(scores(serving.load(export)), with_own_expert[1], atol=1e-6)
    refuse(monkeypatch, "its first call")
    server = serving.load(export)
    for _ in range(2):
        with pytest.raises(InputError, match=r"no built-in model fits it\. Export its workdir again, or install jax=="):
            scores(server)


def test_a_class_that_a_script_registered_must_be_registered_again(store, tmp_path, monkeypatch):
    class Scripted(Mlp):
        pass

    kinds = {("expert", "scripted"): registry.kind_of(Scripted, "scripted", "its code")}
    with monkeypatch.context() as registered:
        registered.setattr(registry, "_scopes", [registry.registered() | kinds])
        expected = export_untrained(store, tmp_path / "export", {"model.experts": "scripted"})
    refuse(monkeypatch, "its StableHLO")
    with pytest.raises(InputError, match="needs your expert scripted, registered before `load`"):
        serving.load(tmp_path / "export")
    monkeypatch.setattr(registry, "_scopes", [registry.registered() | kinds])
    np.testing.assert_allclose(scores(serving.load(tmp_path / "export")), expected, atol=1e-6)


def slow(**settings):
    return pytest.param(settings, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder": "din", "target_aware": False, "embedding.hashes": 3, "experts": "dcn,mlp", "dcn.rank": 0},
        slow(encoder="joint", blocks=2, heads=4, experts="cin,mlp,dcn", tables="expert", **{"cin.maps": "3,2"}),
        slow(encoder="joint", attention="mha", null_slot=False, match_flags=False, recency=False, tower=""),
        slow(encoder="joint", attention="mha_lowrank", kv_rank=3, dtype="bfloat16", mixture="one_gate"),
        slow(encoder="joint", blocks=0, aggregates=False, mixture="shared_bottom", **{"embedding.hashes": 1}),
        slow(encoder="streaming", blocks=2, window=3, null_slot=False, target_aware=False, tower="5,3"),
        slow(encoder="mean", window_aggregates=True, **{"embedding.combiner": "weighted", "mlp.hidden": "6,6"}),
        slow(mixture="ple", experts="mlp,cin", **{"ple.own": "dcn", "embedding.combiner": "concat"}),
        slow(mixture="ple", window_aggregates=True, **{"ple.levels": 1, "embedding.vocabulary": True}),
        slow(tables="task", experts="mlp,mlp,cin", **{"embedding.buckets": 0}),
        slow(aggregates=False, **{"mlp.hidden": 24}),  # as wide as its input, like a cross layer
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_an_old_exports_config_is_worked_out_from_its_shapes(store, tmp_path, monkeypatch, settings):
    settings = settings | {
        "matching_start": False,
        "own_losses": False,
        "shared_window": False,
    }  # as in every export without a config
    expected = export_untrained(store, tmp_path / "export", {f"model.{key}": x for key, x in settings.items()})
    remove_config(tmp_path / "export")
    refuse(monkeypatch, "its StableHLO")
    # Today's ranker sums in other places than that of an old export. The next test reads a real one.
    monkeypatch.setattr(inferred_config, "sums_in_the_ranker", lambda _: settings.get("target_aware", True))
    np.testing.assert_allclose(scores(serving.load(tmp_path / "export")), expected, atol=1e-6)


@pytest.mark.parametrize("release", ["v1", "v5"])
def test_an_old_exports_program_shows_that_it_sums_the_candidates_fields(release):
    export = ROOT / "tests/released" / release / "export"
    assert inferred_config.sums_in_the_ranker((export / "score.jax").read_bytes())
    assert not inferred_config.sums_in_the_ranker((export / "advance_4.jax").read_bytes())

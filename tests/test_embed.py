"""`embed`, with a tiny encoder that the tests make, and with a published one where the hub can be reached."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file
from scipy.special import erf, softmax

from hetero_mmoe.cli.main import main
from hetero_mmoe.tables.reader import Reader, Source
from hetero_mmoe.text import embed, model_files
from hetero_mmoe.text.encoder import SentenceEncoder
from tests.logs import prepared, read_csv, shown, write_csv
from tests.runs import ROOT, refusal

WORDS = ["[UNK]", "red", "hot", "pizza", "soup", ".", "щ", "и"]
LAYER = {f"attention.{name}": (8, 8) for name in ("self.query", "self.key", "self.value", "output.dense")}
LAYER |= {"intermediate.dense": (16, 8), "output.dense": (8, 16), "attention.output.LayerNorm": (8,)}
SHAPES = {f"encoder.layer.{i}.{name}": x for i in (0, 1) for name, x in (LAYER | {"output.LayerNorm": (8,)}).items()}
SHAPES |= {f"embeddings.{name}_embeddings": (10, 8) for name in ("word", "position", "token_type")}
SHAPES["embeddings.LayerNorm"] = (8,)
RANDOM = np.random.default_rng(0)
WEIGHTS = {f"{name}.weight": RANDOM.normal(size=shape) / 2 for name, shape in SHAPES.items()}
WEIGHTS |= {f"{name}.bias": RANDOM.normal(size=shape[0]) / 9 for name, shape in SHAPES.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"))


def tiny_encoder(folder, weights=WEIGHTS):
    (folder / "pool").mkdir(parents=True)
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    tokenizer["model"] = {"type": "WordLevel", "vocab": {x: i for i, x in enumerate(WORDS)}, "unk_token": "[UNK]"}
    settings = {
        "tokenizer": tokenizer,
        "config": {"num_hidden_layers": 2, "num_attention_heads": 2, "layer_norm_eps": 1e-6},
        "sentence_bert_config": {"max_seq_length": 10, "do_lower_case": True},
        "modules": [{"type": "a.Transformer", "path": ""}, {"type": "a.Pooling", "path": "pool"}],
        "pool/config": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
    }
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file(weights, folder / "model.safetensors")
    return folder


def slow_vector(text):
    def linear(name, x):
        return x @ WEIGHTS[f"{name}.weight"].T + WEIGHTS[f"{name}.bias"]

    def norm(name, x):
        unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return unit * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    word, position, kind = (WEIGHTS[f"embeddings.{x}_embeddings.weight"] for x in ("word", "position", "token_type"))
    x = np.array([word[WORDS.index(own)] + position[i] + kind[0] for i, own in enumerate(text.lower().split()[:10])])
    x = norm("embeddings.LayerNorm", x)
    for at in ("encoder.layer.0", "encoder.layer.1"):
        parts = [np.hsplit(linear(f"{at}.attention.self.{name}", x), 2) for name in ("query", "key", "value")]
        read = np.hstack([softmax(q @ k.T / 2, axis=1) @ v for q, k, v in zip(*parts, strict=True)])
        x = norm(f"{at}.attention.output.LayerNorm", x + linear(f"{at}.attention.output.dense", read))
        hidden = linear(f"{at}.intermediate.dense", x)
        x = norm(f"{at}.output.LayerNorm", x + linear(f"{at}.output.dense", hidden * (1 + erf(hidden / 2**0.5)) / 2))
    return x.mean(axis=0)


def test_each_distinct_text_is_encoded_once_and_an_empty_cell_stays_missing(model, tmp_path, monkeypatch):
    texts, encoded, usual = ["Hot soup", None, "pizza " * 30, " Hot soup ", "", "red"] * 3, [], SentenceEncoder.__call__
    monkeypatch.setattr(SentenceEncoder, "__call__", lambda self, own: encoded.extend(own) or usual(self, own))
    monkeypatch.setattr(embed, "_ROWS_AT_A_TIME", 4)
    pq.write_table(given := pa.table({"item": range(18), "menu": texts, "tags": [[1]] * 18}), tmp_path / "in.parquet")
    main(
        [
            "embed",
            f"--input={tmp_path}/in.parquet",
            "--column=menu",
            f"--output={tmp_path}/out.parquet",
            f"--model={model}",
        ]
    )
    found = pq.read_table(tmp_path / "out.parquet")
    assert len(encoded) == 3 and found.drop_columns("menu_vector").to_pylist() == given.to_pylist()
    for text, vector in zip(texts, found["menu_vector"].to_pylist(), strict=True):
        assert vector == (pytest.approx(slow_vector(text), abs=1e-4) if text else None)


def test_a_csv_of_joined_columns_is_a_side_table_that_is_safe_in_a_spreadsheet(model, tmp_path):
    items = {
        "item": ["007", "-a7", "x"],
        "name": ["red", "", ""],
        "dish": ["soup", "pizza", ""],
        "note": ["=A1", "-1,5", ""],
    }
    flags = [f"--input={write_csv(tmp_path / 'in.csv', items)}", "--column=name", "--column=dish", f"--model={model}"]
    main(["embed", *flags, f"--output={tmp_path}/items.csv"])
    found = read_csv(tmp_path / "items.csv")
    assert found["item"] == items["item"] and found["note"] == ["'=A1", "-1,5", ""]
    keys = {"tables": [{"path": "items.csv", "key": "item"}], "features": {"name_dish_vector": "vector"}}
    store = prepared(tmp_path, {"shown": shown(21, item=items["item"] * 7)}, **keys)
    expected = [slow_vector("red . soup"), slow_vector("pizza"), [np.nan] * 8]
    np.testing.assert_allclose(store.pools["f0"].take(store.impressions["f0"][:3], 8), expected, atol=1e-4)


def test_mistakes_are_named_and_nothing_is_written(model, tmp_path, capsys):
    table = write_csv(tmp_path / "in.csv", {"menu": ["red"], "name": [""], "dish": ["a"], "dish_vector": ["1"]})
    usual = {"input": table, "column": "menu", "output": tmp_path / "out.csv", "model": model}
    for changes, message in [
        ({"column": "menus"}, "Did you mean 'menu'"),
        ({"column": "name"}, "has no text in 'name'"),
        ({"column": "dish"}, "'dish_vector' already"),
        ({"output": table}, "would overwrite"),
        ({"model": tmp_path}, "is no sentence encoder"),
    ]:
        assert message in refusal(["embed", *(f"--{key}={x}" for key, x in (usual | changes).items())], capsys)
    assert list(tmp_path.iterdir()) == [table]


def command(folder, texts, model, output="out.parquet"):
    table = write_csv(folder / "in.csv", {"item": range(len(texts)), "menu": texts})
    return ["embed", f"--input={table}", "--column=menu", f"--output={folder / output}", f"--model={model}"]


ENGLISH = [f"{first} {second}" for first in WORDS[1:5] for second in WORDS[1:5]]


@pytest.mark.parametrize("text", ["แกงเขียวหวาน", "红烧肉", "red 비빔밥", "щ и", "🍜🍜"])
def test_text_that_the_model_cannot_read_is_refused_and_a_little_of_it_is_counted(model, tmp_path, capsys, text):
    said = refusal(command(tmp_path, [text, "hot soup"], model), capsys)
    assert "1 of the 2 texts" in said and "--model=sentence-transformers/paraphrase-multilingual" in said
    assert not (tmp_path / "out.parquet").exists()
    main(command(tmp_path, [text, text, "12.50", *ENGLISH], model))
    assert "1 of the 18 texts" in capsys.readouterr().out


@pytest.mark.parametrize("words", [("ต้มยำ", "ผัดไทย"), ("🍕", "🍣"), ("肉", "鱼"), ("๑", "๒")])
def test_texts_that_differ_only_in_unknown_words_are_unread(model, tmp_path, capsys, words):
    texts = [f"red hot {word} pizza soup" for word in words]
    said = refusal(command(tmp_path, ["hot soup", *texts], model), capsys)
    assert f"2 of the 3 texts, such as {texts[0]!r}" in said
    main(command(tmp_path, [texts[0], texts[0].upper(), texts[0].replace(" ", "  "), f"hot {texts[1]}"], model))
    assert "cannot read" not in capsys.readouterr().out


def test_a_reranker_is_refused(tmp_path, capsys):
    reranker = tiny_encoder(tmp_path / "reranker")
    (reranker / "modules.json").unlink()
    (reranker / "config.json").write_text('{"architectures": ["BertForSequenceClassification"]}')
    assert "as a reranker" in refusal(command(tmp_path, ENGLISH, reranker), capsys)


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out.csv.gz"])
def test_one_models_vectors_are_not_replaced_by_anothers(model, tmp_path, capsys, output):
    first = shutil.copytree(model, tmp_path / "first")
    texts = ["", "=hot soup", *ENGLISH]
    main(command(tmp_path, texts, first, output))
    main(command(tmp_path, [*texts, "red"], model, output))
    assert f"gives the same vectors as {first}, revision " in capsys.readouterr().out
    before = (tmp_path / output).read_bytes()

    shutil.rmtree(first)
    tiny_encoder(first, {name: np.ascontiguousarray(weight[::-1]) for name, weight in WEIGHTS.items()})
    assert f"another model: the one that was in {model}" in refusal(command(tmp_path, texts, first, output), capsys)
    assert (tmp_path / output).read_bytes() == before
    if output == "out.parquet":  # as an earlier release wrote it
        pq.write_table(pq.read_table(tmp_path / output).replace_schema_metadata(), tmp_path / output)
    else:
        assert len(Reader(Source(f"{tmp_path}/out*")).parts) == 1
        (tmp_path / f"{output}.model.metadata").unlink()
    assert "another model, which it does not name" in refusal(command(tmp_path, texts, first, output), capsys)
    (tmp_path / output).unlink()
    main(command(tmp_path, texts, first, output))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with one model, whose latest revision has other weights than its first."""
    commits = {"c0ffee": WEIGHTS, "decade": {name: -weight for name, weight in WEIGHTS.items()}}
    folders = {commit: tiny_encoder(tmp_path / "hub" / commit, weights) for commit, weights in commits.items()}

    def download(name, *_, revision=None, allow_patterns=None):
        if name != "sentence-transformers/tiny":
            response = SimpleNamespace(status_code=401, headers={}, request=None)
            raise OSError("no copy here") from model_files.HfHubHTTPError("Bad token", response=response)
        return folders[revision or "decade"]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def test_a_short_name_is_completed_and_a_revision_can_be_kept(hub, tmp_path, capsys):
    main(command(tmp_path, ENGLISH, "tiny@c0ffee"))
    assert "The model is sentence-transformers/tiny, revision c0ffee." in capsys.readouterr().out
    assert "Pass --model=sentence-transformers/tiny@c0ffee." in refusal(command(tmp_path, ENGLISH, "tiny"), capsys)
    main(command(tmp_path, ENGLISH, "sentence-transformers/tiny@c0ffee"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./models/mine", "there is no such folder. Check the path."),
        ("~/a/mine", "there is no such folder. Check the path."),
        ("models/mine", "there is no such folder, and Hugging Face offers no models/mine."),
        ("tinny", "offers no tinny or sentence-transformers/tinny."),
        ("s3://bucket/model", "is a URL"),
        (__file__, "is a file"),
    ],
)
def test_a_model_that_is_not_there_is_said_to_be_missing(hub, tmp_path, capsys, name, message):
    assert message in refusal(command(tmp_path, ENGLISH, name), capsys)


def test_telemetry_is_off_before_the_libraries_are_imported():
    script = """
import os, sys
def stop_at_import(event, details):
    if event == "import" and details[0] in ("onnxruntime", "huggingface_hub"):
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), os.environ.get("HF_HUB_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(stop_at_import)
import hetero_mmoe.text.encoder
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True) == "1 1\n"


@pytest.mark.slow
def test_the_default_model_and_its_onnx_conversion_agree_and_know_what_is_alike():
    names = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
    try:
        for name in names:
            huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"Hugging Face cannot be reached: {error}")
    texts = ["Wood-fired pizza and pasta", "An Italian trattoria", "Tyres and brake repair", "Crème brûlée, 寿司 " * 20]
    weights, onnx = (SentenceEncoder(name)(texts) for name in names)
    np.testing.assert_allclose(weights, onnx, atol=1e-4)
    assert weights[0] @ weights[1] > weights[0] @ weights[2] + 0.2


@pytest.mark.slow
def test_the_model_that_a_refusal_names_reads_other_scripts(tmp_path, capsys):
    try:
        huggingface_hub.hf_hub_download(embed._MULTILINGUAL, "config.json")
    except OSError as error:
        pytest.skip(f"Hugging Face cannot be reached: {error}")
    texts = ["ซุปไก่", "鸡汤", "닭고기 수프", "Куриный суп", "حساء الدجاج", "चिकन सूप", "チキンスープ", "ซ่อมยางรถยนต์"]
    assert "8 of the 8 texts" in refusal(command(tmp_path, texts, "all-MiniLM-L6-v2"), capsys)
    main(command(tmp_path, texts, embed._MULTILINGUAL))
    assert "cannot read" not in capsys.readouterr().out
    soup, *soups, tyres = np.array(pq.read_table(tmp_path / "out.parquet")["menu_vector"].to_pylist())
    assert max(np.linalg.norm(soups - soup, axis=1)) < np.linalg.norm(tyres - soup)

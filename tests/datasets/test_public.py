"""The named datasets, as made-up files in the publishers' layouts, served from this machine's loopback."""

import dataclasses
import functools
import http.server
import shutil
import threading

import pytest

from hetero_mmoe import datasets
from hetero_mmoe.datasets import public
from hetero_mmoe.errors import InputError
from tests.logs import START, write_csv
from tests.runs import ROOT


def movielens(folder):
    (inner := folder / "pack" / "ml-latest-small").mkdir(parents=True)
    ratings = {"userId": [1, 2] * 20, "movieId": range(40), "rating": [3.5, 4.0, 5.0, 1.0] * 10}
    write_csv(inner / "ratings.csv", ratings | {"timestamp": range(START, START + 40)})
    write_csv(inner / "movies.csv", {"movieId": range(40), "title": ["A, The"] * 40, "genres": ["War|Drama"] * 40})
    return shutil.make_archive(folder / "movielens", "zip", folder / "pack")


def census(folder):
    (folder / "inner").mkdir()
    rows = [["0"] * 42 for _ in range(20)]
    for i, row in enumerate(rows):
        row[4], row[7], row[41] = (
            ("Children", "Divorced", "- 50000.") if i % 2 else ("Doctorate degree(PhD EdD)", "Never married", "50000+.")
        )
    for name in ("census-income.data", "census-income.test"):
        (folder / "inner" / name).write_text("".join(", ".join(row) + "\n" for row in rows))
    shutil.make_archive(folder / "pack" / "census", "gztar", folder / "inner")
    return shutil.make_archive(folder / "census", "zip", folder / "pack")


def kuairand(folder):
    (inner := folder / "pack" / "KuaiRand-Pure" / "data").mkdir(parents=True)
    described = public.description.load(public.DESCRIPTIONS / "kuairand.yaml")
    for part, name in enumerate(["4_08_to_4_21", "4_22_to_5_08"]):
        times = [1_649_400_000_000 + (20 * part + i) * 66_000_000 for i in range(20)]
        log = {"user_id": [0] * 20, "video_id": [1] * 20, "time_ms": times, "is_click": [0, 1] * 10, "tab": [1] * 20}
        write_csv(
            inner / f"log_standard_{name}_pure.csv",
            log | {"long_view": [0] * 20},
        )
    write_csv(inner / "video_features_basic_pure.csv", dict.fromkeys(described.features, (1,)))
    write_csv(inner / "user_features_pure.csv", {"user_id": [0], "is_live_streamer": [0]})
    return shutil.make_archive(folder / "kuairand", "gztar", folder / "pack")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HETERO_MMOE_CACHE", str(tmp_path / "cache"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


def point_at(server, monkeypatch, name, file):
    url = f"http://127.0.0.1:{server.server_port}/{file}"
    monkeypatch.setitem(public.DATASETS, name, dataclasses.replace(public.DATASETS[name], url=url))


@pytest.mark.parametrize("make", [movielens, census, kuairand])
def test_a_dataset_is_downloaded_once(tmp_path, server, monkeypatch, make):
    archive = tmp_path / make(tmp_path)
    point_at(server, monkeypatch, make.__name__, archive.name)
    store = datasets.load(make.__name__)
    assert len(store) == 40
    assert store.impressions["labels"][:, 0].mean() == 0.5
    archive.unlink()
    assert datasets.load(make.__name__).path == store.path


def test_a_failed_download_says_which_file_to_put_where(server, monkeypatch):
    point_at(server, monkeypatch, "movielens", "absent.zip")
    with pytest.raises(InputError, match=r"could not be downloaded.*Fetch http.*absent\.zip, unpack it.*--data_dir"):
        datasets.load("movielens")


def test_a_broken_download_is_not_kept(tmp_path, server, monkeypatch):
    point_at(server, monkeypatch, "movielens", "movielens.zip")
    (tmp_path / "movielens.zip").write_text("Sign in to use this network")
    with pytest.raises(InputError, match="not a whole archive"):
        datasets.load("movielens")
    movielens(tmp_path)
    assert len(datasets.load("movielens")) == 40


def test_a_data_dir_is_searched_and_never_leads_to_a_download(tmp_path):
    with pytest.raises(InputError, match=r"has no file ratings\.csv"):
        datasets.load("movielens", tmp_path)
    movielens(tmp_path)
    assert len(datasets.load("movielens", tmp_path)) == 40


@pytest.mark.parametrize(
    ("data", "folder", "rows", "rate"),
    [
        ("census", "census_income_kdd", 299_285, 0.062),
        ("movielens", "ml_latest_small", 100_836, 0.482),
        ("kuairand", "kuairand_pure", 171_671, 0.443),
        (str(ROOT / "experiments/datasets/kuairand_slice.yaml"), "kuairand_pure", 171_671, 0.443),
    ],
)
def test_the_real_files(public_data, data, folder, rows, rate):
    store = datasets.load(data, public_data / folder)
    assert (len(store), store.impressions["labels"][:, 0].mean()) == (rows, pytest.approx(rate, abs=1e-3))

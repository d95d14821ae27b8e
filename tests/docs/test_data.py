import subprocess

import pyarrow.parquet as pq
import pytest

from hetero_mmoe import datasets
from tests.docs.pages import blocks, commands, run_small, write_files_of
from tests.logs import history, write_csv


def run_shell_line(page, program):
    """Runs the line of a page's first example that calls `program`."""
    (line,) = [line for line in blocks(page, "sh")[0].splitlines() if line.startswith(f"{program} ")]
    subprocess.run(line, shell=True, check=True)


def test_the_first_description_is_prepared(here, capsys):
    run_small(["simulate", "--output=example"])
    write_files_of("data")
    run_small(commands("data")[0])
    printed = capsys.readouterr().out
    assert "order given click" in printed
    assert "stores.csv has no `time`: it is taken to have always held." in printed


def test_the_rules_for_labels(here):
    rows = {"item": list("abcde") * 8, "rating": [3, 4, 5, 1] * 10, "status": ["paid", "lost"] * 20}
    write_csv(here / "rows.csv", rows | {"basket_value": [12.5, ""] * 20})
    (here / "d.yaml").write_text("impressions: rows.csv\nfeatures: {item: id}\n" + blocks("data", "yaml")[0])
    store = datasets.load("d.yaml")
    assert [task.name for task in store.description.tasks] == ["liked", "bought", "spend"]
    assert store.impressions["labels"].sum(axis=0).tolist() == [20, 20, 20]


def test_the_planted_tip_is_left_out(here, capsys):
    run_small(["simulate", "--output=example"])
    run_shell_line("leaks", "awk")
    write_files_of("leaks")
    run_small(commands("leaks")[0])
    printed = " ".join(capsys.readouterr().out.split())
    assert " ".join(blocks("leaks", "text")[0].split()) in printed


def test_the_drawn_timeline_is_what_the_ad_sees(here):
    def at(*clock):
        return [f"2024-03-10T{time}:00.001" if time else "" for time in clock]

    times = at("12:00", "12:30", "14:00", "15:00")
    ads = {"user": ["ann"] * 4, "at": times, "store": list("ABCD"), "ordered": [1, 0, 0, 0]}
    write_csv(here / "ads.csv", ads | {"ordered_at": at("12:40", "", "", "")})
    events = {"user": ["ann"] * 3, "at": at("11:40", "12:10", "12:27"), "store": list("xyz"), "action": list("vcv")}
    write_csv(here / "events.csv", events)
    write_csv(here / "ratings.csv", {"store": ["B", "B"], "since": at("09:00", "13:00"), "rating": [4.2, 4.6]})
    (here / "d.yaml").write_text(blocks("leaks", "yaml")[0] + "split: {valid: 0.25, test: 0.25}")
    store = datasets.load("d.yaml")
    assert history(store, 1) == ["x", "A", "y"]
    assert store.impressions[store.description.slot("rating")][1] == pytest.approx(4.2)
    assert history(store, 2) == ["x", "A", "y", "z", "B", "A"]


def test_the_menus_are_embedded(here, monkeypatch):
    from tests import test_embed

    monkeypatch.setattr(test_embed, "WORDS", ["[UNK]", "wood", "fired", "pizza", "and", "salads", "ramen", "gyoza"])
    encoder = test_embed.tiny_encoder(here / "encoder")
    run_shell_line("text", "printf")
    run_small([*commands("text")[0], f"--model={encoder}"])
    assert pq.read_table("menus.parquet").column_names == ["store_id", "menu", "menu_vector"]


@pytest.mark.slow
def test_the_simulator_trains_by_name(here):
    run_small([*commands("datasets")[0], "--config.simulator.users=150", "--config.simulator.days=20"])
    assert any((here / "runs/simulated").iterdir())


def test_the_settings_for_an_old_export(here):
    lines = ["day;shop;price;clicked"]
    lines += [f"{1 + i // 4:02}/03/2024;café;{'1,250' if i else '-999'};{i % 2}" for i in range(40)]
    (here / "old.csv").write_text("\n".join(lines), encoding="cp1252")
    keys = "time: day\nfeatures: {shop: id, price: number}\ntasks: {click: {label: clicked}}"
    (here / "d.yaml").write_text(blocks("files", "yaml")[0] + keys)
    store = datasets.load("d.yaml")
    prices = store.impressions[store.description.slot("price")]
    assert (prices == 1.25).sum() == 39

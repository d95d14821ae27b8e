"""One table, saved as people save it, gives each command the result of the clean file."""

import csv
import datetime
import io
import json
import re

import numpy as np
import openpyxl
import pytest

from hetero_mmoe import datasets
from hetero_mmoe.cli.main import main
from tests.logs import START, describe, read_csv, shown
from tests.runs import refusal

DESCRIPTION = """
impressions: TABLE
user: user
time: time
features: {no: id, on: number, price: number}
history: {features: [no]}
tasks: {click: {label: click}}
"""
PIPELINE = """
table: TABLE
people: TABLE
split: {time: time}
models: [naive_bayes]
resamples: 0
targets: {click: {label: click}}
"""


def clean(rows=240):
    random = np.random.default_rng(0)
    price, kind = random.uniform(0, 3000, rows).round(2), random.integers(3, size=rows)
    return {
        "user": [f"é{i % 9}" for i in range(rows)],
        "time": [datetime.datetime(2024, 3, 1) + datetime.timedelta(hours=2 * i) for i in range(rows)],
        "no": (kind + 1).tolist(),
        "on": [None if i % 7 == 0 else i % 5 for i in range(rows)],
        "price": price.tolist(),
        "member": [None if i % 11 == 0 else bool(x) for i, x in enumerate(kind + random.random(rows) > 1.5)],
        "click": (1 * (random.random(rows) < price / 6000 + kind / 5)).tolist(),
    }


def text(table, delimiter=",", end="\n", **spellings):
    columns = [[spellings.get(name, lambda x: x)(cell) for cell in cells] for name, cells in table.items()]
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator=end).writerows(
        [table, *zip(*columns, strict=True)]
    )
    return out.getvalue()


def workbook(table):
    book = openpyxl.Workbook()
    for row in (["Ads shown"], list(table), *zip(*table.values(), strict=True)):
        book.active.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


def german(number):
    return f"{number:,.2f}".translate({ord(","): ".", ord("."): ","})


def epoch(time):
    return int(time.replace(tzinfo=datetime.UTC).timestamp())


TABLE = clean()
SAVED = {
    "german.csv": text(TABLE, ";", "\r\n", price=german, time=lambda t: f"{t:%d.%m.%Y %H:%M}").encode(),
    "american.csv": text(TABLE, price="{:,}".format, time=lambda t: f"{t:%m/%d/%Y %I:%M %p}").encode("utf-8-sig"),
    "unicode.txt": text(TABLE, "\t", "\r\n", click=lambda x: ("No", "yes")[x]).encode(),
    "titled.csv": b"Ads shown, March,,,,\n\n" + text(TABLE).replace("\n", "\n,,,,,,\n\n", 9).encode(),
    "padded.csv": text(TABLE, end=",,\n").replace("user,time", " User ,TIME").replace(",click", ", Click").encode(),
    "pandas.csv": text(TABLE, no=float, click=float, on=lambda x: "NA" if x is None else float(x)).encode(),
    "database.csv": text(TABLE, click=bool, on=lambda x: "null" if x is None else x, time=lambda t: f"{t}+00").encode(),
    "seconds.csv": text(TABLE, time=epoch, member=lambda x: x if x is None else int(x)).encode(),
    "book.xlsx": workbook(TABLE),
}


def results(folder, name, content, settings="", flags=()):
    """Of `prepare`, `select` and `campaign`."""
    (folder / name).write_bytes(content)
    for file, template in {"d.yaml": DESCRIPTION, "p.yaml": PIPELINE}.items():
        (folder / file).write_text(template.replace("TABLE", name) + settings)
    store = datasets.load(str(folder / "d.yaml"))
    main(["select", f"--input={folder / name}", "--target=click", f"--output={folder}/s.json", *flags])
    main(["campaign", f"--pipeline={folder}/p.yaml", f"--workdir={folder}/w"])
    picks = json.loads((folder / "s.json").read_text())["selected"]
    return {
        "store": {
            f"{i} {key}": x for i, part in enumerate((store.impressions, store.events)) for key, x in part.items()
        },
        "picks": [(pick["feature"].lower(), round(pick["score"], 6)) for pick in picks],
        "scores": {  # a reason spells a column as the file does
            key: [cell.lower() for cell in cells] for key, cells in read_csv(folder / "w/click/scores.csv").items()
        },
    }


@pytest.fixture(autouse=True, scope="module")
def expected(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hetero_mmoe.campaign.report.render", lambda *_: "")  # drawing takes the most time
        yield results(tmp_path_factory.mktemp("clean"), "clean.csv", text(TABLE).encode())


@pytest.mark.parametrize("name", SAVED)
def test_the_result_is_that_of_the_clean_file(expected, tmp_path, name):
    np.testing.assert_equal(results(tmp_path, name, SAVED[name]), expected)


def test_each_command_takes_the_settings_that_its_message_names(expected, tmp_path, capsys):
    content = text(TABLE, "'", on=lambda x: "?" if x is None else x).encode("cp1252")
    settings, lines = {"encoding": "cp1252", "separator": "'", "missing": "?"}, ""
    (tmp_path / "t.csv").write_bytes(content)
    for name, value in settings.items():
        (tmp_path / "d.yaml").write_text(DESCRIPTION.replace("TABLE", "t.csv") + lines)
        assert f"`{name}`" in refusal(["prepare", f"--data={tmp_path}/d.yaml"], capsys)
        lines += f'{name}: "{value}"\n'
    flags = [f"--{name}={value}" for name, value in settings.items()]
    np.testing.assert_equal(results(tmp_path, "t.csv", content, lines, flags), expected)
    (tmp_path / "t.csv").write_text(text(TABLE), "utf-8")
    scoring = ["campaign", f"--workdir={tmp_path}/w", f"--score={tmp_path}/t.csv", f"--output={tmp_path}/lists"]
    assert "`encoding` to utf-8" in refusal(scoring, capsys)
    main([*scoring, "--encoding=utf-8"])
    assert read_csv(tmp_path / "lists/click.csv") == expected["scores"]


def test_a_positive_value_that_no_row_has_is_pointed_out(tmp_path, capsys):
    tasks = {"click": {"label": "click", "positive": ["order", "purchse"]}}
    data = describe(tmp_path, {"shown": shown(click=["order", "purchase", "none", "none"] * 5)}, tasks=tasks)
    main(["prepare", f"--data={data}"])
    assert re.findall("no row has '(.*?)'", capsys.readouterr().out) == ["purchse"]


def test_a_label_is_positive_in_any_letter_case(tmp_path):
    tasks = {"click": {"label": "click", "positive": ["order", "Order"]}}
    data = describe(tmp_path, {"shown": shown(click=["order", "Order", "ORDER", "none", "None"] * 4)}, tasks=tasks)
    assert datasets.load(str(data)).impressions["labels"][:, 0].tolist() == [1, 1, 1, 0, 0] * 4


def test_a_setting_settles_what_the_file_does_not(tmp_path, capsys):
    table = {name: cells[:140] for name, cells in TABLE.items()}  # up to 12 March
    (tmp_path / "iso").mkdir()
    doubtful = text(table, time=lambda t: f"{t:%d/%m/%Y %H:%M}")
    (tmp_path / "t.csv").write_text(doubtful)
    select = ["select", f"--input={tmp_path}/t.csv", "--target=click", f"--output={tmp_path}/s.json"]
    pipeline = ["campaign", f"--pipeline={tmp_path}/p.yaml", f"--workdir={tmp_path}/w"]
    for setting in ("", "dates: day_first"):
        (tmp_path / "d.yaml").write_text(DESCRIPTION.replace("TABLE", "t.csv") + setting)
        (tmp_path / "p.yaml").write_text(PIPELINE.replace("TABLE", "t.csv") + setting)
        for arguments in () if setting else (select, pipeline, ["prepare", f"--data={tmp_path}/d.yaml"]):
            assert "row 1, column 'time': '01/03/2024 00:00' may start with the day" in refusal(arguments, capsys)
    wanted = results(tmp_path / "iso", "t.csv", text(table).encode())
    main([*select, "--dates=day_first"])
    main(pipeline)
    main(["campaign", f"--workdir={tmp_path}/w", f"--score={tmp_path}/t.csv", f"--output={tmp_path}/lists"])
    assert (tmp_path / "s.json").read_text() == (tmp_path / "iso/s.json").read_text()
    assert read_csv(tmp_path / "lists/click.csv") == wanted["scores"]
    np.testing.assert_equal(datasets.load(f"{tmp_path}/d.yaml").impressions["time"], wanted["store"]["0 time"])


def test_predict_gives_the_scores_of_the_clean_file(trained, example, tmp_path):
    table = {name: cells[-30:] for name, cells in read_csv(example.parent / "impressions.csv").items()}
    messy = text(table, ";", "\r\n", user_id=float, distance_km=lambda cell: cell.replace(".", ",") or "NA")
    scores = []
    for content in (text(table).encode(), f"Ads\r\n\r\n{messy.replace('store_id', ' Store_ID ')}".encode("utf-8-sig")):
        (tmp_path / "ads.csv").write_bytes(content)
        main(["predict", f"--workdir={trained}", f"--input={tmp_path}/ads.csv", f"--output={tmp_path}/p.csv"])
        scores.append({name: cells for name, cells in read_csv(tmp_path / "p.csv").items() if name.startswith("p_")})
    assert len(scores[0]["p_click"]) == 30
    assert scores[0] == scores[1]


def test_predict_takes_the_settings_too(trained, tmp_path, capsys):
    scores = []
    for time, distance, flags in ((START, 1.234, []), ("14/11/2023 16:13:20", "1,234", ["--decimal=comma"])):
        (tmp_path / "ads.csv").write_text(f"user_id|time_ms|store_id|distance_km\n1|{time}|a|{distance}\n")
        arguments = ["predict", f"--workdir={trained}", f"--input={tmp_path}/ads.csv", f"--output={tmp_path}/p.csv"]
        main([*arguments, *flags])
        scores.append(read_csv(tmp_path / "p.csv"))
    assert scores[0] == scores[1]
    assert "Set `decimal` to point or comma" in refusal(arguments, capsys)


def test_after_training_on_decimal_commas_a_point_is_not_taken_for_granted(tmp_path, capsys):
    results(tmp_path, "german.csv", SAVED["german.csv"])
    assert datasets.load(f"{tmp_path}/d.yaml").manifest["decimal_commas"]
    (tmp_path / "new.csv").write_text("user;member;time;no;on;price\na;1;2024-04-01;1;1;1.200\n")
    arguments = ["campaign", f"--workdir={tmp_path}/w", f"--score={tmp_path}/new.csv", f"--output={tmp_path}/lists"]
    assert "Set `decimal`" in refusal(arguments, capsys)

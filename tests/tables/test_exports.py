"""Folders and files as Spark, Hive, Athena, Delta and pandas leave them."""

import datetime
import gzip
import json
import sys

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.selection import select
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import Reader, Source, digest
from tests.tables.reading import chunks, ids_in


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.fixture
def export(tmp_path):
    root = tmp_path / "lr=0.1/_runs/[shown]"
    write(root / "dt=2024-03-08/country=a%2Fb/000000_0", id=[1])
    write(root / "dt=2024-03-08/country=NA/part-1.snappy.parquet", id=pa.array([], pa.int8()))
    write(root / "dt=2024-03-09/country=__HIVE_DEFAULT_PARTITION__/part-0.parquet", ID=["2"], price=[2.5])
    write(root / "_temporary/0/dt=2024-03-09/part-0.parquet", id=[9])
    write(root / "dt=2024-03-09/.hive-staging/part-0.parquet", id=[9])
    for name in ("_SUCCESS", "_committed_1", ".part-0.crc", "q.csv.metadata", "dt=2024-03-08_$folder$"):
        (root / name).write_text("id,x\n9,9\n")
    (root / "dt=2024-03-09/part-1.parquet").touch()
    (root / "dt=2024-03-09/part-2.csv.gz").write_bytes(gzip.compress(b""))
    return root


@pytest.mark.parametrize("pattern", [None, "**/*", "dt=*", "*/*/*"])
def test_a_folder_or_a_glob_has_the_rows_of_its_parts_and_their_partitions(export, pattern):
    location = export.with_name("[[]shown]") / pattern if pattern else export
    assert Reader(Source(str(location))).columns == ["id", "dt", "country", "price"]
    assert ids_in(location) == ["1", "2"]
    assert ids_in(location, "country") == ["a/b", None]
    assert ids_in(location, "dt") == ["2024-03-08", "2024-03-09"]
    assert ids_in(location, "price") == [None, "2.5"]


def test_one_partition_keeps_its_column_and_a_moved_part_is_other_data(export):
    assert ids_in(export / "dt=2024-03-08", "dt") == ["2024-03-08"]
    before = digest(Source(str(export)))
    (export / "dt=2024-03-09").rename(export / "dt=2024-03-10")
    assert digest(Source(str(export))) != before


def test_a_columns_type_is_that_of_all_parts(tmp_path):
    random = np.random.default_rng(0)
    for part, (region, code) in enumerate([("NA", 1), ("EU", "b"), (None, "1")]):
        (folder := tmp_path / f"region={region or '__HIVE_DEFAULT_PARTITION__'}").mkdir()
        y = 1 * (random.random(200) < (0.9, 0.5, 0.1)[part])
        pd.DataFrame({"code": code, "y": y}).to_csv(folder / "part-0.csv", index=False)
    found = select(tmp_path, "y", 2)
    assert found.features == ["region", "code"]
    assert found.relevance["region"] > 100  # which it would not be, if NA were a gap


def test_a_delta_table_has_the_rows_of_its_current_version(tmp_path, monkeypatch):
    for ids, mode in (([1, 2], "error"), ([3, 4], "overwrite"), ([5], "append")):
        deltalake.write_deltalake(tmp_path, pa.table({"id": ids, "p": ["a b"] * len(ids)}), mode=mode, partition_by="p")
    deltalake.DeltaTable(tmp_path).delete("id = 4")
    for location in (tmp_path, tmp_path / "*/*.parquet"):
        assert sorted(ids_in(location)) == ["3", "5"]
        assert ids_in(location, "p") == ["a b"] * 2
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"_delta_log.*\[delta\]"):
        ids_in(tmp_path)


@pytest.mark.parametrize("feature", ["delta.columnMapping.mode", "deletion vectors"])
def test_a_delta_table_whose_files_are_not_its_rows_is_refused(tmp_path, feature):
    deltalake.write_deltalake(tmp_path, pa.table({"id": range(30)}))
    (log,) = tmp_path.glob("_delta_log/*.json")
    actions = {key: value for line in log.read_text().splitlines() for key, value in json.loads(line).items()}
    if feature == "deletion vectors":  # one that is written in the log, and masks six rows
        rows = "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg000621onSa2MLhi"
        mask = {"storageType": "i", "pathOrInlineDv": rows, "sizeInBytes": 44, "cardinality": 6}
        actions["add"]["deletionVector"], names = mask, ["deletionVectors"]
        actions["protocol"] = {"minReaderVersion": 3, "minWriterVersion": 7}
        actions["protocol"] |= {"readerFeatures": names, "writerFeatures": names}
    else:
        schema = json.loads(actions["metaData"]["schemaString"])
        schema["fields"][0]["metadata"] = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "id"}
        actions["metaData"] |= {"schemaString": json.dumps(schema), "configuration": {feature: "name"}}
        actions["protocol"] = {"minReaderVersion": 2, "minWriterVersion": 5}
    log.write_text("\n".join(json.dumps({key: value}) for key, value in actions.items()))
    with pytest.raises(InputError, match="has deletion vectors or mapped columns"):
        ids_in(tmp_path)


def test_a_manifest_is_known_by_its_content_and_a_table_may_be_called_so(tmp_path):
    (tmp_path / "1f-manifest.csv").write_text("s3://bucket/a.csv\n")
    (tmp_path / "ads_manifest").write_text('{\n  "entries": [{"url": "s3://bucket/a.csv"}]\n}')
    for number, name in enumerate(("README_first.csv", "a.csv", "shipping_manifest.csv")):
        (tmp_path / name).write_text(f"id,x\n{number},0\n")
    assert ids_in(tmp_path) == ids_in(tmp_path / "*.csv") == ["0", "1", "2"]


def test_no_rows_are_lost_to_a_folder_among_files_or_to_a_partitions_value(tmp_path):
    for number, name in enumerate(("a.parquet", "b.parquet/part-0", "e=draft.tmp/0", "e=video.metadata/0")):
        write(tmp_path / name, id=[number])
    assert ids_in(tmp_path / "*.parquet") == ["0", "1"]
    assert ids_in(tmp_path) == ["0", "1", "2", "3"]


def test_parts_that_databricks_has_replaced_are_no_rows(tmp_path):
    write(tmp_path / "part-0-tid-1.parquet", id=[1])
    write(tmp_path / "part-0-tid-2.parquet", id=[2])
    (tmp_path / "_committed_2").write_text('{"added":["part-0-tid-2.parquet"],"removed":["part-0-tid-1.parquet"]}')
    assert ids_in(tmp_path) == ["2"]


def test_a_part_with_no_header_may_lack_the_last_columns_unless_all_do(tmp_path):
    (tmp_path / "000000_0").write_text("1\x01a, b\n2\x01c\n")
    with pytest.raises(InputError, match="has a cell for 'id'"):
        ids_in(tmp_path, columns=("x", "y", "id"))
    (tmp_path / "000001_0").write_text("3\x01d\x017\n")
    assert ids_in(tmp_path, columns=("x", "y", "id")) == [None, None, "7"]
    assert ids_in(tmp_path, "y", columns=("x", "y", "id")) == ["a, b", "c", "d"]


def test_sparks_vectors_in_json_lines(tmp_path):
    cells = [{"type": 1, "values": [1.5, 0, 0]}, {"type": 0, "size": 3, "indices": [1], "values": [2.0]}]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"v": cell}) for cell in cells))
    assert chunks(tmp_path / "a.jsonl", "v")[0].vectors("v").items.tolist() == [1.5, 0, 0, 0, 2, 0]


def test_an_iceberg_table_is_refused(tmp_path):
    write(tmp_path / "data/0.parquet", id=[1])
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/v1.metadata.json").touch()
    with pytest.raises(InputError, match="Iceberg"):
        ids_in(tmp_path / "data/*")


ROWS = [
    {"ad": {"item": 7, "at": {"zone": "x"}}, "cart": [{"id": 1}, {"id": 2}]},
    {"ad": None, "cart": []},
    {"ad": {"item": 8, "at": None}, "cart": None},
]


@pytest.mark.parametrize("form", ["parquet", "jsonl", "dicts", "arrow", "pandas"])
def test_nested_fields_have_dotted_names(tmp_path, form):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "parquet")
    (tmp_path / "jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    rows = {"dicts": ROWS, "arrow": pa.Table.from_pylist(ROWS), "pandas": pd.DataFrame(ROWS)}.get(form)
    source = Source(str(tmp_path / form), table=None if rows is None else ObjectTable(rows, form))
    (chunk,) = Reader(source).read(["ad.item", "ad.at.zone", "cart.id"])
    assert chunk.ids("ad.item").to_pylist() == ["7", None, "8"]
    assert chunk.ids("ad.at.zone").to_pylist() == ["x", None, None]
    items, counts, is_given = chunk.id_lists("cart.id")
    assert (items.to_pylist(), counts.tolist(), is_given.tolist()) == (["1", "2"], [2, 0, 0], [True, True, False])


def test_json_keeps_long_ids_and_mixed_values(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 12345678901234567890123, "x": {}}\n{"id": "nan", "x": 1}\n{"id": true}')
    assert ids_in(tmp_path / "a.jsonl") == ["12345678901234567890123", "nan", "true"]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"id": x}) for x in (float("nan"), 'a": NaN', "NaN")))
    assert ids_in(tmp_path / "a.jsonl") == [None, 'a": NaN', "NaN"]


def test_a_part_that_is_no_part_of_the_table_is_named(tmp_path):
    for name, text in {"a.csv": "id,y\n1,0\n", "README.md": "Ads\n", "b.csv": "2,1\n3,0\n"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"b\.csv shares no column with .*a\.csv"):
        ids_in(tmp_path)


def test_a_range_index_is_not_made_up_for_a_table_that_was_cut(tmp_path):
    pq.write_table(pa.Table.from_pandas(pd.DataFrame({"x": range(5)}).rename_axis("id")).slice(3), tmp_path / "a")
    with pytest.raises(InputError, match="has no column 'id'"):
        ids_in(tmp_path / "a")


def test_int96_times_are_utc_and_may_be_in_the_year_9999(tmp_path):
    times = [datetime.datetime(2024, 3, 8), datetime.datetime(9999, 12, 31)]
    pq.write_table(pa.table({"t": times}), tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=False)
    (chunk,) = chunks(tmp_path / "a", "t", timezone="Asia/Shanghai")
    assert chunk.times("t").earliest.tolist() == np.array(times, "M8[us]").astype(int).tolist()


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    zone = random.integers(3, size=600)
    frame = pd.DataFrame({"zone": pd.Categorical(zone), "noise": random.random(600), "y": 1 * (zone == 1)})
    return frame.set_axis(frame["y"].to_numpy() * 100 + random.integers(90, size=600))


def test_integer_categories_of_pandas_stay_categories_and_its_unnamed_index_is_never_picked(tmp_path, frame):
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    pd.read_csv(tmp_path / "a.csv").to_csv(tmp_path / "again.csv")
    frame.set_index(frame.index + 1, append=True).to_csv(tmp_path / "levels.csv")
    assert select(tmp_path / "a.parquet", "y").relevance == pytest.approx(select(frame, "y").relevance)
    for table in (*tmp_path.iterdir(), pd.read_csv(tmp_path / "a.csv")):
        found = select(table, "y")
        assert sorted(found.features) == ["noise", "zone"]
        assert all("row index" in reason for reason in found.skipped.values())


@pytest.mark.parametrize("index", [pd.Index([5, 9], name="id"), pd.RangeIndex(5, 10, 4, name="id")])
def test_a_named_index_is_a_column(tmp_path, index):
    (frame := pd.DataFrame({"x": [1, 2]}, index)).to_parquet(tmp_path / "a.parquet")
    (chunk,) = Reader(Source("rows", table=ObjectTable(frame, "rows"))).read(["id"])
    assert ids_in(tmp_path / "a.parquet") == chunk.ids("id").to_pylist() == ["5", "9"]


def test_select_takes_the_columns_of_a_file_with_no_header(tmp_path, frame):
    frame[["y", "zone", "noise"]].to_csv(tmp_path / "day_0.gz", sep="\t", header=False, index=False)
    for target in ("y", str(frame["y"].iloc[0])):
        with pytest.raises(InputError, match="name its `columns`"):
            select(tmp_path / "day_0.gz", target)
    assert select(tmp_path / "day_0.gz", "y", columns=["y", "zone", "noise"]).rows == 600

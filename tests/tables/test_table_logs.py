"""Where a table has a log, that decides which files are its rows, and what their partition values are."""

import datetime
import json
import shutil

import deltalake
import pyarrow as pa
import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.parts import find_parts
from tests.tables.reading import ids_in
from tests.tables.test_exports import write


def move_files(table, place):
    """Moves a Delta table's files. `place` gives the new path in the log for a file's number."""
    (log,) = table.glob("_delta_log/*.json")
    actions = [json.loads(line) for line in log.read_text().splitlines()]
    files = {path.name: path for path in table.rglob("*.parquet")}
    for number, added in enumerate(action["add"] for action in actions if "add" in action):
        source = files[added["path"].rpartition("/")[2]]
        added["path"] = place(number)
        target = table / added["path"].removeprefix("file://")
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    log.write_text("\n".join(map(json.dumps, actions)))


def log_batch(sink, name, *files, action="add"):
    entries = [json.dumps({"path": f"s3a://bucket/run=1/{file}", "action": action}) for file in files]
    (sink / "_spark_metadata").mkdir(exist_ok=True)
    (sink / "_spark_metadata" / name).write_text("\n".join(["v1", *entries]))


def by_id(location, column):
    return dict(zip(ids_in(location), ids_in(location, column), strict=True))


@pytest.mark.parametrize("place", ["x{0}/a.parquet", "_{0}/a.parquet", "shop=z/{0}.parquet", "file://{1}/away/{0}"])
def test_a_delta_tables_partition_values_come_from_its_log(tmp_path, place):
    table = tmp_path / "t"
    rows = pa.table({"id": [1, 2, 3], "shop": ["a/b", "007", None], "day": [datetime.date(2024, 3, 8)] * 3})
    deltalake.write_deltalake(table, rows, partition_by=["shop", "day"])
    move_files(table, lambda number: place.format(number, tmp_path))
    assert by_id(table, "shop") == {"1": "a/b", "2": "007", "3": None}
    assert ids_in(table, "day") == ["2024-03-08"] * 3
    assert by_id(table / "shop=007", "shop") == {"2": "007"}


def test_values_keep_the_spelling_of_their_folders_on_which_stored_runs_depend(tmp_path):
    noon = datetime.datetime(2024, 3, 8, 12)
    keys = {"text": "a b%", "number": 2.5, "flag": True, "local": noon, "utc": noon.replace(tzinfo=datetime.UTC)}
    deltalake.write_deltalake(tmp_path, pa.Table.from_pylist([{"id": 1} | keys]), partition_by=list(keys))
    with_log = repr(find_parts(str(tmp_path)))
    shutil.rmtree(tmp_path / "_delta_log")
    assert repr(find_parts(str(tmp_path))) == with_log


@pytest.fixture
def sink(tmp_path):
    """A copy of a streaming query's output, in which the first attempt at batch 1 was never committed."""
    sink = tmp_path / "copy"
    for number, name in enumerate(["p=a b/0.parquet", "p=c/1.parquet", "p=c/2.parquet"]):
        write(sink / name, id=[number])
        log_batch(sink, str(number), name.replace(" ", "%20"))
    write(sink / "p=c/1-retried.parquet", id=[1])
    log_batch(sink, ".3.unfinished.tmp", "p=c/1-retried.parquet")
    return sink


def test_a_streaming_sink_has_the_rows_that_were_committed(sink):
    assert ids_in(sink) == ids_in(sink / "*/*.parquet") == ids_in(sink.parent) == ["0", "1", "2"]
    assert ids_in(sink, "p") == ["a b", "c", "c"]
    assert ids_in(sink / "p=c") == ["1", "2"]


def test_a_compacted_log_replaces_the_batches_before_it(sink):
    for name in "01":
        (sink / "_spark_metadata" / name).unlink()
    with pytest.raises(InputError, match="lacks batch 0"):
        ids_in(sink)
    log_batch(sink, "1.compact", "p=a%20b/0.parquet", "p=c/1.parquet")
    assert ids_in(sink) == ["0", "1", "2"]
    log_batch(sink, "3", "p=c/1.parquet", action="delete")
    assert ids_in(sink) == ["0", "2"]


def test_a_sink_that_is_not_whole_is_refused(sink):
    (sink / "p=c/2.parquet").unlink()
    with pytest.raises(InputError, match=r"2\.parquet is missing, though _spark_metadata lists it"):
        ids_in(sink)
    (sink / "_spark_metadata/2").write_text('v1\n{"path": "s3')
    with pytest.raises(InputError, match="_spark_metadata/2 cannot be read"):
        ids_in(sink)


@pytest.fixture
def delta(tmp_path):
    """A Delta table from which the rows 2 and 4 were deleted."""
    rows = pa.table({"id": [1, 2, 3, 4], "shop": ["a", "a", "b", "b"]})
    deltalake.write_deltalake(tmp_path / "t", rows, partition_by=["shop"])
    deltalake.DeltaTable(tmp_path / "t").delete("id in (2, 4)")
    (tmp_path / "links").mkdir()
    return tmp_path / "t"


@pytest.mark.parametrize("location", ["links/a", "links/a/*.parquet", "links", "links/*", "t/shop=b/../shop=a"])
def test_a_link_to_a_partition_has_its_current_rows(delta, location):
    (delta.parent / "links/a").symlink_to("../t/shop=a")
    assert by_id(delta.parent / location, "shop") == {"1": "a"}


def test_so_have_links_to_files_and_a_table_with_a_partition_on_another_disk(delta):
    links = delta.parent / "links"
    for path in delta.glob("shop=a/*"):
        (links / path.name).symlink_to(path)
    assert ids_in(links) == ["1"]
    (delta / "shop=b").symlink_to((delta / "shop=b").rename(delta.parent / "disk"))
    assert ids_in(delta) == ["1", "3"] and ids_in(delta / "shop=b") == ["3"]


def test_a_path_that_only_passes_through_a_table_is_not_in_it(delta):
    write(delta.parent / "plain/0.parquet", id=[7])
    assert ids_in(delta / "../plain") == ["7"]


def test_the_other_logs_are_found_behind_a_link(sink):
    link = sink.parent / "link"
    link.symlink_to(sink / "p=c")
    assert ids_in(link) == ["1", "2"]
    (sink / ".hoodie").mkdir()
    with pytest.raises(InputError, match="Hudi"):
        ids_in(link)

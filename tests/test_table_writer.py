import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hetero_mmoe.campaign import list_file
from hetero_mmoe.storage.table_writer import table_writer
from hetero_mmoe.tables.reader import Reader, Source
from tests.logs import read_csv
from tests.runs import run
from tests.test_faults import FULL_DISK

HARMFUL = ["=1+1", " =A1", "\t@SUM(A1)", "-1\n=A1", "+cmd|' /C calc'!A0", "-2+3+app|topic!item", '-HYPERLINK("x")']
HARMFUL += ["+[book.xlsx]sheet", "\uff1d1+1", "-SUM\uff08A1\uff09", "-E1(2)"]
HARMLESS = ["a=b", "-17", "+4.5", "-1e-3", "-1,5", "007", "-ujOeHw", "--_a9", "+a/b+9Q==", "@anna", "-", "-größe"]
HARMLESS += ["+ sequence", "+1 (555) 010-9999", "-0.5|0.25"]


def write(path, table):
    said = []
    with table_writer(path, table.schema, said.append) as write_batch:
        for batch in table.to_batches(4):
            write_batch(batch)
    return said


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_only_what_can_call_something_is_changed_and_counted(tmp_path, kind):
    table = pa.table({"id": pa.array([*HARMLESS, *HARMFUL, *HARMFUL, None], kind)})
    table = table.append_column("row", pa.array(range(len(table))))
    (said,) = write(tmp_path / "t.csv", table)
    assert read_csv(tmp_path / "t.csv")["id"] == [*HARMLESS, *(f"'{cell}" for cell in HARMFUL * 2), ""]
    assert f"run {2 * len(HARMFUL)} of the cells in {tmp_path}/t.csv" in said
    assert ".parquet" in said
    assert write(tmp_path / "t.parquet", table) == []
    assert pq.read_table(tmp_path / "t.parquet")["id"].to_pylist() == table["id"].to_pylist()


def test_nothing_is_said_where_nothing_is_changed(tmp_path):
    assert write(tmp_path / "t.csv", pa.table({"id": HARMLESS})) == []


def test_headers_and_lists_are_guarded_and_such_a_file_is_replaced(tmp_path):
    table = pa.table({"=SUM(A1)": [["=A1", "b"], ["a"]], "vector": [[-0.5, -1e-9], [1.0, 2.0]]})
    for _ in range(2):
        assert "run 2 of the cells" in write(tmp_path / "t.csv", table)[0]
    assert read_csv(tmp_path / "t.csv") == {"'=SUM(A1)": ["'=A1|b", "a"], "vector": ["-0.5|-1e-9", "1|2"]}


def test_a_list_of_people_points_to_a_workbook_which_keeps_its_ids(tmp_path):
    table = pa.table({"id": ["=A1", "-ujOeHw"], "rank": [1, 2], "decile": [1, 6], "p_churn": [0.5, 0.25]})
    said = []
    for name in ("list.csv", "list.xlsx"):
        list_file.write(tmp_path / name, table, said.append)
    assert read_csv(tmp_path / "list.csv")["id"] == ["'=A1", "-ujOeHw"]
    assert len(said) == 1 and "run 1 of the cells" in said[0] and "--format=xlsx" in said[0]
    (chunk,) = Reader(Source(str(tmp_path / "list.xlsx"))).read(["id"])
    assert chunk.texts("id").to_pylist() == ["=A1", "-ujOeHw"]


WRITES_A_LIST = """
import pathlib, pyarrow
from hetero_mmoe.campaign import list_file
from hetero_mmoe.cli import cache
table = pyarrow.table(dict(id=list(map(str, range({rows}))), rank=range({rows})))
cache.run = lambda flags: list_file.write(pathlib.Path("{path}"), table)
"""


@pytest.mark.parametrize("rows", [2, 5000])  # the disk fills when the workbook is closed, or while rows are added
def test_a_full_disk_under_a_workbook_is_reported_and_keeps_the_earlier_list(tmp_path, rows):
    path = tmp_path / "list.xlsx"
    path.write_text("earlier")
    said = run(["cache"], status=2, prelude=WRITES_A_LIST.format(rows=rows, path=path) + FULL_DISK.format(3000))
    (line,) = said.splitlines()
    assert "list.xlsx" in line and "File too large" in line and "free space" in line
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"list.xlsx": "earlier"}

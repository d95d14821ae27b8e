import contextlib
import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import cells, reader
from hetero_mmoe.tables.reader import Source


def ids_in(path, column="id"):
    return [
        id for chunk in reader.read(Source(str(path)), [column]) for id in chunk.cast(column, cells.as_id).to_pylist()
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,x\n007,1\né,2\n".encode()),
        ("a.tsv", "x\tid\r\n1\t007\r\n2\té\r\n".encode("utf-16")),
        ("a.csv", "id,x\n007,1\né,2\n".encode("utf-16-le")),
        ("a.csv", "id,x\n007,1\né,2\n".encode("utf-16-be")),
        ("a.csv", "ID ;x\n007;1,5\né;2\n;\n".encode("cp1252")),
        ("a.csv", "id,x\n007,JOSÉ® groß“\né,2\n".encode("cp1252")),  # its line 2 is valid UTF-8
        ("a.csv", 'Export\n\nid,x\n007,"a\nb"\né,2'.encode("utf-8-sig")),
        ("a.csv.gz", gzip.compress("id,x\n007,1\né,2\n".encode(), mtime=0)),
        ("a.csv", "As of March 10, 2024\nid,x,y\n007,1,2\né,1,2".encode()),
        ("a.csv", "Spend, by year\nid,2023,2024\n007,1,2\né,1,2".encode()),
        ("a.csv", "Export, March\nx;id\n1,5;007\n2,5;é".encode()),
        ("a.csv", "Preis, netto;id\n1,5;007\n2,5;é".encode()),
        ("a.csv", "id,y,,,\n007,0,a,b,c\né,0,a,b,c".encode()),
        ("a.csv", ",id\na,007\nb,é".encode()),
        ("a.jsonl", '{"id": "007"}\n\n{"x": 1, "id": "é"}\n'.encode()),
    ],
)
def test_text_formats(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert ids_in(tmp_path / name) == ["007", "é"]


def test_the_id_seven_is_the_same_across_a_glob_of_formats(tmp_path):
    (tmp_path / "a.csv").write_text("id,x\n7.0,1\n")
    (tmp_path / "b.jsonl").write_text('{"id": 7}\n')
    pq.write_table(pa.table({"id": [7.0, None]}), tmp_path / "c.parquet")
    assert ids_in(tmp_path / "*") == ["7", "7", "7", None]


def test_no_type_is_guessed_from_the_first_rows(tmp_path):
    (tmp_path / "a.csv").write_text("id,x\n" + "1,1\n" * 50_000 + "007,1\nabc,1\n")
    assert ids_in(tmp_path / "a.csv")[-3:] == ["1", "007", "abc"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"idd,x\n1,2\n", "no column 'id'. Did you mean 'idd'"),
        ("a.csv", b"id,id\n1,2\n", "2 columns called 'id'"),
        ("a.csv", b"id,x\n1,2\n1,2\n1,2,3\n", "row 3: 3 cells"),
        ("a.csv", b"id,x\n1,2\n1e+20,3\n", "row 2, column 'id'"),
        ("a.csv", b"id,tags\n" + b"1,a|b\n" * 9 + b"1,a|b,2\n", "row 10: 3 cells"),
        ("a.csv", b'id,note\n1,a\n2,"5 inch\n3,b\n', "line 3: a quote opens a cell"),
        ("a.csv", "id\né\n".encode() + "é\n".encode("cp1252"), "line 3 is not UTF-8, but line 2 is"),
        ("a.csv", b"", "is empty"),
        ("a.csv.gz", gzip.compress(b"id,x\n1,2\n" * 99, mtime=0)[:-12], "cannot be read"),
        ("a.parquet", b"id,x\n1,2\n", "cannot be read"),
        ("a.jsonl", b'{"id": 1}\n{"id"', "line 2"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        ids_in(tmp_path / name)


@pytest.mark.parametrize(
    ("pattern", "found"), [("*.csv", ["a.csv"]), ("**/*.csv", ["a.csv", "b/a.csv"]), ("b/*", ["b/a.csv"])]
)
def test_an_output_is_refused_only_where_the_input_would_find_it(tmp_path, pattern, found):
    for name in ("a.csv", "b/a.csv", "a.json"):
        with pytest.raises(InputError, match="or join") if name in found else contextlib.nullcontext():
            reader.check_not_input(tmp_path / name, str(tmp_path / pattern))


def test_a_file_that_is_written_again_shows_its_new_keys(tmp_path):
    for key in ("id", "user"):
        (tmp_path / "a.jsonl").write_text(f'{{"{key}": 7}}\n')
        assert ids_in(tmp_path / "a.jsonl", key) == ["7"]

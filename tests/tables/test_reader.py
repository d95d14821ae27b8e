import bz2
import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hetero_mmoe.errors import InputError
from tests.tables.reading import chunks, ids_in


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,x\n007,1\né,2\n".encode()),
        ("a.tsv", "x\tid\r\n1\t007\r\n2\té\r\n".encode()),
        ("a.csv", "ID ;x\n007;1,5\né;2\n;\n".encode()),
        *(("000000_0", f"x{x}id\n1{x}007\n2{x}é\n".encode()) for x in "\x01 ~^§"),
        ("a.jsonl", '{"id": "007"}\r{"id": "é"}\r'.encode()),
        ("part-0", bz2.compress("id,x\n007,1\né,2\n".encode())),
        ("part-0", gzip.compress('{"id": "007"}\n{"id": "é"}'.encode(), mtime=0)),
        ("a.csv", "x,id,\na,007,c\nb,é,d".encode()),
        ("a.csv", "id\n\nReport,of,March\nx,y,id\na,b,007\nb,c,é".encode()),
        ("a.csv", 'id,x\n007,"12\\", thin"\né,\\N'.encode()),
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
        ("a.csv", "id\né\n".encode() + "é\n".encode("cp1252"), "is not UTF-8 text. Set `encoding`"),
        ("a.tsv", b'id\tq\tx\n1\t"thin\t0\n2\ta\t0\n3\t12"\t0\n', "line 2: a quote opens a cell"),
        ("a.txt", b"id'x\n1'2\n", "set `separator`"),
        ("a.csv.snappy", b"\x00\x01", "snappy compression"),
        ("a", b"ORC\x11\x00", "Save it as one of those"),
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


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["id,x\nЯ,1\n", '{"id": "Я"}'])
def test_no_encoding_is_guessed(tmp_path, encoding, text):
    (tmp_path / "a").write_text(text, encoding)
    with pytest.raises(InputError, match="Set `encoding`"):
        ids_in(tmp_path / "a")
    assert ids_in(tmp_path / "a", encoding=encoding) == ["Я"]


def test_an_encoding_that_would_garble_the_file_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("id,x\nЯ,1\n", "utf-8")
    with pytest.raises(InputError, match="Set its `encoding` to utf-8"):
        ids_in(tmp_path / "a.csv", encoding="cp1251")
    assert ids_in(tmp_path / "a.csv", encoding="utf-8") == ["Я"]


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("id\na;b\nc;d\n", {}, ["a;b", "c;d"]),
        ("x'id\n1'a\n", {"separator": "'"}, ["a"]),
        ("1|Le Café, Paris|0\n2|a, b|1\n", {"columns": ("x", "id", "y")}, ["Le Café, Paris", "a, b"]),
        ("1\x01a b\n", {"columns": ("x", "id")}, ["a b"]),
        ('1,"[\\"a\\",\\"b\\"]",0\n2,a\\\\b,1\n', {"columns": ("x", "id", "y")}, ['["a","b"]', "a\\\\b"]),
        ("1,a;b\n", {"columns": ("x", "id"), "separator": ","}, ["a;b"]),
        ('id,x\n"The \\"Big\\" one",1\n"a,\\\\",2\nC:\\d,3\n', {}, ['The "Big" one', "a,\\", "C:\\d"]),
        ('id,x\n"C:\\",1\n"a\\""b",2\n', {}, ["C:\\", 'a\\"b']),
        ('id,x\n"a\\",b",1\n', {}, ['a",b']),
        ('id,x\n"a\\"b",1\n5" disk,2\n', {}, ['a"b', '5" disk']),
        ('id,x\n"a,\\\\b",1\n', {}, ["a,\\\\b"]),
        ('x,id\n1,"Main St\nParis, France"\n', {}, ["Main St\nParis, France"]),
    ],
)
def test_separators_and_quotes(tmp_path, text, settings, expected):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    assert ids_in(tmp_path / "a.csv", **settings) == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('"a,\\\\b",1\n"",2\n', ["a,\\b", None]),
        ('"a,\\\\b",1\n"c""d",2\n', ["a,\\\\b", 'c"d']),  # written with escape='"'
        ('"\\\\host\\a,b",1\n', ["\\\\host\\a,b"]),
    ],
)
def test_a_part_that_spark_wrote_has_its_backslashes_doubled_unless_it_shows_otherwise(tmp_path, rows, expected):
    (tmp_path / "part-00000-1f-c000.csv").write_text(f"id,x\n{rows}")
    assert ids_in(tmp_path) == expected


def test_a_longer_separator_is_named(tmp_path):
    (tmp_path / "a.dat").write_text("7::108\n")
    with pytest.raises(InputError, match="Replace a longer separator, such as '::', with a tab"):
        ids_in(tmp_path / "a.dat", columns=("id", "x"))


def test_rows_cross_the_ends_of_blocks_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("hetero_mmoe.limits.ROW_BYTES", 64)
    expected = [f'é{i}\n"{i}' for i in range(200)]
    (tmp_path / "a.csv").write_text("Title\nid,x\n" + "".join(f'"é{i}\n\\"{i}",1\n' for i in range(200)), "utf-8")
    assert len(chunks(tmp_path / "a.csv", "id")) > 20
    assert ids_in(tmp_path / "a.csv") == expected


def test_the_blocks_of_a_wide_file_are_joined_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("hetero_mmoe.limits.ROW_BYTES", 2000)
    header = ",".join(["id", *(f"x{i}" for i in range(199))])
    (tmp_path / "a.csv").write_text(header + "".join(f"\n{row}{',1' * 199}" for row in range(100)))
    found = chunks(tmp_path / "a.csv", "id")
    assert 1 < len(found) < 10 and found[1].offset == len(found[0])
    assert ids_in(tmp_path / "a.csv") == list(map(str, range(100)))


def test_a_file_that_is_written_again_shows_its_new_keys(tmp_path):
    for key in ("id", "user"):
        (tmp_path / "a.jsonl").write_text(f'{{"{key}": 7}}\n')
        assert ids_in(tmp_path / "a.jsonl", key) == ["7"]

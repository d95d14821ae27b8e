"""Files far past each limit are refused by a process that has little memory and little time."""

import gzip
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe import limits
from tests.logs import describe, shown
from tests.runs import run
from tests.tables.reading import chunks

CAPPED = """
import resource, sys
from hetero_mmoe.cli.main import main
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for arguments in {commands}:
    try:
        main(arguments)
    except SystemExit as stopped:
        assert stopped.code == 2
"""


def endless(path, start, megabyte, count):
    """A gzip file may have many members."""
    path.write_bytes(gzip.compress(start) + gzip.compress(megabyte) * count)


def test_each_limit_has_a_quick_and_clear_refusal(tmp_path):
    mb = 1 << 20
    (tmp_path / "wide.csv").write_text(",".join(map(str, range(2 * limits.COLUMNS))))
    (tmp_path / "wide.jsonl").write_text("".join(json.dumps({i: 0}) + "\n" for i in range(2 * limits.COLUMNS)))
    endless(tmp_path / "line.csv.gz", b"", b"x" * mb, 2500)
    endless(tmp_path / "quote.csv.gz", b"x,y\n" + b"1,0\n" * 300 + b'"', b"1,0\n" * (mb // 4), 100)
    pq.write_table(pa.table({"x": ["a", "b" * 20 * mb], "y": [0, 1]}), tmp_path / "cell.parquet")
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        book.writestr("xl/sharedStrings.xml", bytes(limits.WORKBOOK_BYTES + 1))
    tables = {
        "wide.csv": "more than 100,000 columns",
        "wide.jsonl": "more than 100,000 columns",
        "line.csv.gz": "a row of over 8 MB",
        "quote.csv.gz": "a row of over 8 MB",
        "cell.parquet": "goes on for over 1 MB",
        "big.xlsx": "unpacks to over 512 MB",
    }
    cases = [
        (["select", f"--input={tmp_path / name}", "--target=y", f"--output={tmp_path}/s.json"], message)
        for name, message in tables.items()
    ]
    for kind, message in {"vector": "more than 16,384 items", "ids": "more than 65,536 items"}.items():
        data = describe(tmp_path / kind, {"shown": shown(item=["1|" * 10**5 + "1"] * 20)}, features={"item": kind})
        cases.append((["prepare", f"--data={data}"], message))
    laughs = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(15))
    texts = {"over 1 MB": "a: b\n" * mb, "nested more than 20 deep": "[" * 10**5, "more than 300,000 values": laughs}
    for i, (message, content) in enumerate(texts.items()):
        (tmp_path / f"{i}.yaml").write_text(content)
        cases.append((["prepare", f"--data={tmp_path}/{i}.yaml"], message))
    for i in range(40):
        (tmp_path / f"p{i}.yaml").write_text(f"include: [p{i + 1}.yaml, ./p{i + 1}.yaml]" if i < 39 else "seed: 0")
    cases.append((["campaign", f"--pipeline={tmp_path}/p0.yaml", f"--workdir={tmp_path}/w"], "more than 100 files"))

    said = run(["--version"], prelude=CAPPED.format(commands=[arguments for arguments, _ in cases])).splitlines()
    for line, (_, message) in zip(said[:-1], cases, strict=True):
        assert message in line
        assert len(line) < 400


def test_a_table_of_real_width_is_read(tmp_path):
    names = [f"a long and descriptive name, number {i}" for i in range(10_000)]
    (tmp_path / "t.tsv").write_text("\t".join(names) + "\n" + "\t".join("1" * len(names)))
    (chunk,) = chunks(tmp_path / "t.tsv", *names)
    assert (len(chunk), len(chunk.cells)) == (1, len(names))

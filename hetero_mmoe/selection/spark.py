"""The Spark engine. Executors keep the blocks, and the driver gets only what `Blocks` is asked to return."""

import contextlib
import io
import json
import os
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hetero_mmoe.errors import InputError
from hetero_mmoe.selection.blocks import Block, Counts, Reading, Result, add, merged_counts, value_counts
from hetero_mmoe.selection.cells import as_block
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.text import has_backslash_escapes


@contextlib.contextmanager
def session(master: str | None) -> Iterator[Any]:
    """The active session, or a new one that ends with the block. With no master from anywhere, that is local."""
    try:
        from pyspark.sql import SparkSession
    except ImportError:
        raise InputError("The Spark engine needs pyspark: pip install 'hetero-mmoe[spark]'.") from None
    if active := SparkSession.getActiveSession():
        yield active
        return
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(f"{home}/bin/java" if home else "java"):
        where = f" JAVA_HOME={home} has none." * bool(home)
        raise InputError(f"Spark needs Java 17 or later, for example: apt install openjdk-17-jre-headless.{where}")
    builder = SparkSession.builder.appName("hetero_mmoe").config("spark.ui.showConsoleProgress", "false")
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ  # spark-submit has the master then
    if master or not is_submitted:
        builder = builder.master(master := master or "local[*]")
    if master and master.startswith("local"):
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        builder = builder.config("spark.ui.enabled", "false")
    try:
        with _without_pandas_warning():
            spark = builder.config("spark.log.level", "OFF").getOrCreate()
    except Exception as error:  # from Python, Py4J or the JVM
        raise InputError(f"Spark did not start with the master {master!r}: {_cause(error)}") from None
    try:
        yield spark
    finally:
        spark.stop()


def open_uri(spark: Any, uri: str, notation: Notation) -> Any:
    """A DataFrame, through Spark's own readers. CSV cells stay text, as in ours."""
    try:
        if re.search(r"\.(csv|tsv)\b", uri):
            strict = {"header": True, "enforceSchema": False, "multiLine": True, "mode": "FAILFAST"}
            separator = notation.separator or ("\t" if ".tsv" in uri else ",")
            escape = _escape(spark.read.text(uri), separator)
            return spark.read.csv(uri, sep=separator, encoding=notation.encoding, escape=escape, **strict)
        return spark.read.parquet(uri)
    except Exception as error:
        raise InputError(f"Spark cannot read {uri}: {_cause(error)}") from None


def _escape(lines: Any, separator: str) -> str:
    """The character that a CSV table has before a quote inside a cell: a second quote, or Spark's backslash."""
    suspects = lines.where(lines.value.contains('\\"')).head(1000)  # each is a row of one line
    return "\\" if any(has_backslash_escapes(row.__iter__, separator, False) for row in suspects) else '"'


class SparkBlocks:
    in_memory = False

    def __init__(self, blocks: Any) -> None:
        """`blocks` is an RDD. Spark frees what it keeps of that once nothing refers to it."""
        from pyspark import StorageLevel

        self._blocks = blocks.persist(StorageLevel.MEMORY_AND_DISK)

    def reduce(self, statistic: Callable[[Block], Result], merge: Callable[[Result, Result], Result] = add) -> Result:
        with _reporting_input_errors():
            return self._blocks.map(statistic).treeReduce(merge)

    def map(self, change: Callable[[Block], Block]) -> "SparkBlocks":
        return SparkBlocks(self._blocks.map(change))

    def by_column(self, columns: Sequence[int], summary: Callable[[int, Counts], Result]) -> dict[int, Result]:
        counts = self._blocks.flatMap(lambda block: ((i, value_counts(block.columns([i])[0])) for i in columns))
        gathered = counts.groupByKey(min(len(columns), self._blocks.getNumPartitions()))
        return dict(gathered.map(lambda item: (item[0], summary(item[0], merged_counts(list(item[1]))))).collect())


def from_parts(spark: Any, count: int, read: Callable[[int], Iterable[Block]]) -> SparkBlocks:
    """Returns blocks that Spark reads with a task for each part. Few parts are then spread over all executors."""
    context = spark.sparkContext
    blocks = context.parallelize(range(count), count).flatMap(lambda part: enumerate(read(part), start=part))
    if count < context.defaultParallelism:
        blocks = blocks.partitionBy(context.defaultParallelism)
    return SparkBlocks(blocks.values())


def by_position(frame: Any, columns: Sequence[int]) -> Any:
    """Returns the columns, renamed by position. Spark takes a dot for a path, and two cases for one name."""
    return frame.toDF(*(f"c{i}" for i in range(len(frame.columns)))).select([f"c{i}" for i in columns])


def from_frame(
    frame: Any, names: Sequence[str], target: str, categorical: Collection[int], notation: Notation
) -> SparkBlocks:
    wanted, position = [*names, target], {name: i for i, name in enumerate(frame.columns)}

    def convert(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        task, offset = TaskContext.get(), 0
        part = task.partitionId() if task else 0
        for batch in batches:
            chunk = Chunk(dict(zip(wanted, batch.columns, strict=True)), f"partition {part}", offset, notation)
            yield pa.record_batch({"block": [_packed(as_block(chunk, names, target, categorical, part))]})
            offset += len(batch)

    with _without_pandas_warning():
        packed = by_position(frame, [position[name] for name in wanted]).mapInArrow(convert, "block binary")
    return SparkBlocks(packed.rdd.map(lambda row: _unpacked(row[0])))


def _packed(block: Block) -> bytes:
    np.savez(buffer := io.BytesIO(), *block[:3], json.dumps(block.reading, default=list))
    return buffer.getvalue()


def _unpacked(data: bytes) -> Block:
    with np.load(io.BytesIO(data)) as saved:
        values, target, ids, reading = saved.values()
    *sets, units, strays, words, unlabelled, commas = json.loads(str(reading))
    units, strays, words = (tuple(map(tuple, x)) for x in (units, strays, words))
    return Block(
        values, target, ids, Reading._make((*map(frozenset, sets), frozenset(units), strays, words, unlabelled, commas))
    )


@contextlib.contextmanager
def _reporting_input_errors() -> Iterator[None]:
    """An executor's error comes back as the text of a traceback."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"hetero_mmoe\.errors\.\w+: (.*)", str(error)):
            raise InputError(found[1]) from None
        if "No module named" in str(error):
            raise InputError(f"Install hetero_mmoe on Spark's executors. They say: {_cause(error)}") from None
        if found := re.search(
            r".*(CSV header does not conform.*|\[MALFORMED.*|\[FAILED_READ_FILE.*)", str(error), re.S
        ):
            raise InputError(f"Spark cannot read the table: {found[1].splitlines()[0][:300]}") from None
        if "Cannot reduce empty RDD" in str(error):
            raise InputError("The table has no rows.") from None
        raise


@contextlib.contextmanager
def _without_pandas_warning() -> Iterator[None]:
    """PySpark insists that pandas is installed, and doubts its version. No data passes through it here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        yield


def _cause(error: Exception) -> str:
    found = re.search(r"(?:Exception|Error): (.+)", str(error))
    return (found[1] if found else str(error).partition("\n")[0])[:300]

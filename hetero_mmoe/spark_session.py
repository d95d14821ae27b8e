"""Starts Spark, and turns its errors into ours."""

import contextlib
import logging
import os
import re
import shutil
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from hetero_mmoe.errors import InputError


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
    usual = signal.getsignal(signal.SIGINT)
    try:
        with without_pandas_warning():
            spark = builder.config("spark.log.level", "OFF").getOrCreate()
    except Exception as error:  # from Python, Py4J or the JVM
        raise InputError(f"Spark did not start with the master {master!r}: {cause(error)}") from None
    if signal.getsignal(signal.SIGINT) is not usual:  # PySpark's handler fails if it interrupts a call to the JVM
        signal.signal(signal.SIGINT, usual)
    logging.root.addFilter(_is_not_py4j)
    try:
        yield spark
    finally:
        spark.stop()
        logging.root.removeFilter(_is_not_py4j)


def _is_not_py4j(record: logging.LogRecord) -> bool:
    """Py4J logs a traceback for each error that it raises anyway."""
    return "py4j" not in record.pathname


@contextlib.contextmanager
def reporting_input_errors() -> Iterator[None]:
    """An executor's error comes back as the text of a traceback."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"hetero_mmoe\.errors\.\w+: (.*)", str(error)):
            raise InputError(found[1]) from None
        if "No module named" in str(error):
            raise InputError(f"Install hetero_mmoe on Spark's executors. They say: {cause(error)}") from None
        if found := re.search(
            r".*(CSV header does not conform.*|\[MALFORMED.*|\[FAILED_READ_FILE.*)", str(error), re.S
        ):
            raise InputError(f"Spark cannot read the table: {found[1].splitlines()[0][:300]}") from None
        if found := re.search(r"^(?:OS|Permission|FileNotFound)Error: (.*)", str(error), re.M):
            raise OSError(f"An executor says: {found[1]}") from None
        if re.search(r"^[\w.]*MemoryError", str(error), re.M):
            raise InputError("An executor ran out of memory. Give each more, or fewer cores.") from None
        if "Cannot reduce empty RDD" in str(error):
            raise InputError("The table has no rows.") from None
        raise


@contextlib.contextmanager
def without_pandas_warning() -> Iterator[None]:
    """PySpark insists that pandas is installed, and doubts its version. No data passes through it here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        yield


def cause(error: Exception) -> str:
    found = re.search(r"(?:Exception|Error): (.+)", str(error))
    return (found[1] if found else str(error).partition("\n")[0])[:300]

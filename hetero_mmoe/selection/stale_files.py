"""Refuses a URI at which Spark's plain readers would take replaced or uncommitted files for rows."""

import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import table_logs

_FORMATS = {table_logs.DELTA_LOG: "a Delta table", table_logs.SINK_LOG: "a streaming query's output"}
_FORMATS |= dict.fromkeys(table_logs.UNREAD_LOGS, "an Iceberg or Hudi table")


class StaleFileCheck:
    """Looks for tables' logs through Hadoop's file system, which is what can reach the URI."""

    def __init__(self, spark: Any, uri: str) -> None:
        self._uri = uri
        self._java = spark.sparkContext._jvm
        self._new_path = self._java.org.apache.hadoop.fs.Path
        path = self._new_path(uri)
        self._files = path.getFileSystem(spark.sparkContext._jsc.hadoopConfiguration())
        self._root = self._files.makeQualified(path)
        self._checked: set[str] = set()

    def above_the_uri(self) -> None:
        self._check_upwards(self._root)

    def above_files(self, uris: Iterable[str]) -> None:
        names_by_folder: dict[str, set[str]] = {}
        for uri in uris:
            folder, _, name = unquote(uri).rpartition("/")
            names_by_folder.setdefault(folder + "/", set()).add(name)
        for folder, names in names_by_folder.items():
            self._check_upwards(self._new_path(folder))
            for commit in self._find(self._new_path(folder), table_logs.DATABRICKS_COMMITS):
                if names.intersection(table_logs.removed_names(self._read_text(commit))):
                    raise self._refusal("a folder with files that Databricks has replaced")

    def _check_upwards(self, folder: Any) -> None:
        while folder is not None and folder.toString() not in self._checked:
            self._checked.add(folder.toString())
            for log, what in _FORMATS.items():
                is_followed = log == table_logs.SINK_LOG and folder.equals(self._root)  # Spark does, from there only
                if not is_followed and self._find(folder, log):
                    raise self._refusal(f"{what}, {folder.toString()}")
            address = folder.toUri()
            if address.getScheme() == "file":  # it may be a link into a table
                self._check_upwards(self._new_path("file", None, os.path.realpath(address.getPath())))
            folder = folder.getParent()

    def _find(self, folder: Any, pattern: str) -> list[Any]:
        from py4j.protocol import Py4JJavaError

        escaped = re.sub(r"[][*?{}\\]", r"\\\g<0>", folder.toString())
        try:
            found = self._files.globStatus(self._new_path(self._new_path(escaped), pattern))
        except Py4JJavaError as error:
            if not re.search("AccessDenied|AccessControl", str(error)):  # a user may have no right to a folder above
                raise
            return []
        return [status.getPath() for status in found or ()]

    def _read_text(self, path: Any) -> str:
        stream = self._files.open(path)
        try:
            return stream.readAllBytes().decode(errors="replace")
        finally:
            stream.close()

    def _refusal(self, where: str) -> InputError:
        return InputError(
            f"{self._uri} reads from {where}, and Spark would take stale files there for rows. Name it by a plain "
            "path, on a disk that the executors share. Or, in Python, pass a DataFrame from that format's own reader."
        )

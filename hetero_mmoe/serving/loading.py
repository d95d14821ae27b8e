"""Opens a workdir or an export as a `Server`, with newer copies of its side tables if there are any."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from hetero_mmoe.data.prepare.newer_tables import TableFiles, check_table_files, newer_tables, table_number
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.export import is_export
from hetero_mmoe.serving.export.reader import open_export
from hetero_mmoe.serving.export.side_tables import name_table
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.serving.server import Server
from hetero_mmoe.tables.notation import Notation


def open_server(
    path: Path,
    tables: TableFiles | None = None,
    notify: Callable[[str], object] = lambda _: None,
    notation: Notation | None = None,
) -> Server:
    tables = check_table_files(tables)
    if is_export(path):
        server = open_export(path, notify)
    else:
        from hetero_mmoe.serving.live import open_live  # which imports Flax, and an export does without that

        server = open_live(path)
    _check_user_tables_are_given(path, server.featuriser, tables)
    if tables:
        return _replace_tables(server, tables, notify, notation)
    return server


def _check_user_tables_are_given(path: Path, featuriser: Featuriser, tables: TableFiles) -> None:
    """An export has no rows of the tables that describe users. Without those, every user would be scored as unknown."""
    description = featuriser.description
    given = {table_number(description, name) for name in tables}
    missing = []
    for number, side in enumerate(featuriser.sides):
        if not len(side["key"]) and number not in given:
            missing.append(name_table(description, number))
    if missing:
        flags = " ".join(f"--table={name}=FILE" for name in missing)
        argument = dict.fromkeys(missing, "FILE")
        raise InputError(
            f"{path} is an export, which holds no side table that describes users, and its model needs those. "
            f"Pass {flags}, or in Python tables={argument}."
        )


def _replace_tables(
    server: Server, tables: TableFiles, notify: Callable[[str], object], notation: Notation | None
) -> Server:
    newer = newer_tables(server.featuriser, tables, notation, server.featuriser.known_ids)
    for notice in newer.notices:
        notify(notice)
    featuriser = dataclasses.replace(server.featuriser, sides=newer.sides, pools=newer.pools)
    recommender = server.recommender
    if recommender:
        recommender = recommender.replace_tables(featuriser, newer)
    return Server(server.identity, featuriser, server.ranker, recommender, server.item_counts)

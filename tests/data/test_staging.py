import numpy as np
import pytest

from hetero_mmoe.data.prepare.staging import staging


def stage_random_rows(database, rows, columns):
    generator = np.random.default_rng(0)
    for start in range(0, rows, 50_000):
        cells = generator.integers(2**62, size=(columns, min(rows - start, 50_000)))
        database.insert("log", {f"c{i}": column for i, column in enumerate(cells)})


@pytest.mark.parametrize(("cores", "columns", "threads"), [(2, 16, 2), (64, 16, 4), (64, 100, 2), (64, 600, 1)])
def test_each_thread_has_the_memory_that_its_rows_need(tmp_path, cores, columns, threads):
    with staging(tmp_path, cores) as database:
        stage_random_rows(database, 10, columns)
        query = "SELECT current_setting('threads'), parse_formatted_bytes(current_setting('memory_limit'))"
        used, memory = database.row(query)
    assert used == threads
    assert memory / threads > max(125e6, 2e6 * columns)  # DuckDB's own minimum, and two row groups


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "rows", "columns"), [(16, 3_000_000, 62), (64, 8_000_000, 16), (64, 130_000, 2000)])
def test_a_table_larger_than_the_memory_is_sorted_on_any_number_of_cores(tmp_path, cores, rows, columns):
    with staging(tmp_path, cores) as database:
        stage_random_rows(database, rows, columns)
        keys = np.concatenate([part["c0"].copy() for part in database.columns("SELECT * FROM log ORDER BY c0, c1, c2")])
    assert len(keys) == rows
    assert (np.diff(keys) >= 0).all()

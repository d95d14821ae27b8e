import numpy as np
import pytest

from hetero_mmoe.config import fill_defaults, resolve
from hetero_mmoe.data.chosen_settings import choose_ranker_settings
from tests.logs import START, prepared, shown


def log_of(folder, users, events, rows):
    """Each user has so many events, and then so many rows."""
    names = [f"u{user}" for user in range(users)]
    past = {"user": names * events, "time": START + np.arange(users * events), "item": ["i"] * (users * events)}
    ads = shown(users * rows, user=names * rows, time=START + 10**6 + np.arange(users * rows))
    return prepared(folder, {"shown": ads, "events": past}, history={"events": "events.csv"})


def choose(store, **settings):
    config = resolve(settings)
    return fill_defaults(config, choose_ranker_settings(store, config))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return log_of(tmp_path_factory.mktemp("log"), users=20, events=400, rows=20)


@pytest.mark.parametrize(
    ("settings", "window", "reach"),
    [
        ({}, 512, 512),
        ({"model.window": 100}, 100, 100),
        ({"data.history_length": 20}, 20, 20),
        ({"data.history_length": 9000}, 512, 9000),
        ({"data.history_length": -1}, 512, -1),
        ({"data.history_length": 20, "model.window": 100}, 100, 100),
        ({"data.history_length": 20, "model.shared_window": False}, 64, 20),  # as stored runs were trained
    ],
)
def test_either_key_sets_the_window_and_training_reaches_as_far(store, settings, window, reach):
    config = choose(store, **settings)
    assert (config.model.window, config.events_before_a_row) == (window, reach)


def test_users_with_many_events_and_one_row_get_a_short_window(tmp_path):
    assert choose(log_of(tmp_path, users=40, events=400, rows=1)).model.window == 128


@pytest.mark.parametrize(("length", "rows"), [(64, 1), (256, 4), (1024, 6)])
def test_the_longer_the_histories_the_more_rows_share_their_embeddings(store, length, rows):
    assert choose(store, **{"model.encoder": "joint", "data.history_length": length}).train.segment_rows == rows

"""A log with every kind of field, both sources of events, a delay and a label window, and models of it."""

import numpy as np
import pytest

from hetero_mmoe import serving
from hetero_mmoe.cli.main import main
from hetero_mmoe.serving.predict import predict
from tests.logs import START, describe, read_csv
from tests.runs import train_arguments
from tests.serving.shop import Shop


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("shop")

    def log(rows, **rest):
        """Times are whole minutes, so many are equal."""
        columns = {
            "user": random.choice(["ann", "bob", "7"], rows),
            "time": START + 60 * random.integers(200, size=rows),
        }
        return {name: x.tolist() for name, x in (columns | {"item": random.integers(400, size=rows)} | rest).items()}

    items = {
        "item": list(range(390)),
        "tags": ["|".join(map(str, random.integers(9, size=i % 4))) for i in range(390)],
        "photo": [" ".join(map(str, random.normal(size=3).round(2))) for _ in range(390)],
    }
    ads = log(
        400, price=random.random(400).round(2), click=random.integers(2, size=400), order=random.integers(2, size=400)
    )
    events = log(900, action=random.choice(["view", "buy"], 900))
    describe(
        folder,
        {"shown": ads, "events": events, "items": items},
        tables=[{"path": "items.csv", "key": "item"}],
        features={"item": "id", "tags": "ids", "photo": "vector", "price": "number"},
        history={"events": "events.csv", "engagement": "action", "from_impressions": True, "delay": "2m"}
        | {"features": ["item", "tags", "photo", "price"]},
        tasks={"click": {"label": "click"}, "order": {"label": "order", "given": "click", "window": "5m"}},
    )
    return Shop(
        folder, *([dict(zip(t, row, strict=True)) for row in zip(*t.values(), strict=True)] for t in (ads, events))
    )


def trained_on(shop, name, **changes):
    workdir, small = shop.folder / name, {"train.steps": 6, "model.experts": "mlp,cin", "data.history_length": 20}
    main(train_arguments(shop.folder / "dataset.yaml", workdir, **small | changes))
    predict(workdir, str(shop.folder / "shown.csv"), workdir / "scores.csv")
    return workdir, serving.load(workdir), np.array(list(read_csv(workdir / "scores.csv").values()), float).T


@pytest.fixture(scope="session")
def streaming(shop):
    """The workdir, its server, and what `predict` gives for every impression."""
    changes = {"model.encoder": "streaming", "model.window": 6, "model.blocks": 2, "model.window_aggregates": True}
    changes["model.counted_values"] = 40  # fewer than a user meets
    return trained_on(shop, "streaming", **changes)


@pytest.fixture(scope="session")
def whole_life(shop):
    """The default encoder, with a window that is longer than any history."""
    return trained_on(shop, "whole_life", **{"model.attention": "mha", "data.history_length": -1})


@pytest.fixture(scope="session")
def counting(shop):
    changes = {"model.encoder": "none", "model.embedding.vocabulary": True}
    return trained_on(shop, "counting", **changes)


@pytest.fixture(scope="session")
def joint(shop):
    return trained_on(shop, "joint", **{"model.encoder": "joint", "model.attention": "mha"})

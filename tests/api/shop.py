"""A log as DataFrames, whose true logit is known: 2 for a big ad, 1 for each unit of price, 2.5 for a known store."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit

USERS, ROWS = 400, 16000
STORES = ["a", "b", "c", "d"]
START = pd.Timestamp("2024-03-01")
SMALL = {
    "data.history_length": 8,
    "model.width": 8,
    "model.latents": 2,
    "model.ffn": 8,
    "model.experts": "mlp,dcn",
    "model.mlp.hidden": 32,
    "model.dcn.rank": 2,
    "model.dcn.layers": 1,
    "model.dropout": 0,
    "train.batch_size": 256,
    "train.steps": 300,
    "train.eval_every": 300,
    "train.learning_rate": 0.01,
}


def make_frames():
    """Each user has been to two of the four stores. All stores are shown equally often at all times."""
    rng = np.random.default_rng(0)
    visited = np.array([rng.choice(STORES, 2, replace=False) for _ in range(USERS)])
    events = pd.DataFrame({"user": np.repeat(np.arange(USERS), 4), "store": np.tile(visited, 2).ravel()})
    events["at"] = START - pd.to_timedelta(rng.permutation(len(events)) * 61 + 1, "s")
    shown = pd.DataFrame(
        {
            "user": rng.integers(USERS, size=ROWS),
            "at": START + pd.to_timedelta(np.arange(ROWS) * 61, "s"),
            "store": STORES * (ROWS // 4),
            "size": rng.choice(["big", "small"], ROWS),
            "price": rng.normal(size=ROWS),
            "noise": rng.normal(size=ROWS),
        }
    )
    shown["is_known"] = (visited[shown["user"]] == shown["store"].to_numpy(str)[:, None]).any(axis=1)
    truth = 2 * (shown["size"] == "big") + shown["price"] + 2.5 * shown["is_known"] - 2.25
    shown["clicked"] = rng.random(ROWS) < expit(truth)
    return shown, events, pd.DataFrame({"store": STORES, "tags": [["x"], ["x", "y"], [], ["z"]]})


SHOWN, EVENTS, STORE_TABLE = make_frames()
DATA = {
    "impressions": SHOWN,
    "user": "user",
    "time": "at",
    "calendar": [],
    "features": {"store": "id", "size": "id", "price": "number", "noise": "number"},
    "history": {"events": EVENTS, "features": ["store"]},
    "tasks": {"click": {"label": "clicked"}},
}
TEST_ROWS = SHOWN.tail(ROWS // 10)


def predict_logits(model, frame, **options):
    return logit(model.predict(frame, **options)["p_click"].to_numpy())

"""Stores what this release stores, for later ones to open: python -m tests.released.make tests/released/NAME

Run it when a format version is new. Never change a folder that it has written.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from hetero_mmoe import serving
from hetero_mmoe.cli.main import main
from tests.logs import START, describe, read_csv, shown
from tests.runs import TINY, train_arguments
from tests.services import in_a_thread

JOINT = TINY | {"model.width": 4, "model.embedding.buckets": 64, "train.steps": 10, "train.batch_size": 40}
STREAMING = JOINT | {
    "model.encoder": "streaming",
    "model.window": 4,
    "model.experts": "mlp",
    "model.window_aggregates": True,
}
PIPELINE = "{table: shown.csv, exclude: [user, time], resamples: 0, targets: {click: {label: click}}}"
TUNED = {
    "data": "dataset.yaml",
    "variants": {"trees": {"lightgbm": {"num_iterations": 5, "num_threads": 1}}},
    "search": {"lightgbm.min_data_in_leaf": {"low": 5, "high": 50}},
    "trials": 2,
    "seeds": 1,
}


def make(folder):
    random, rows = np.random.default_rng(0), 400
    price = random.random(rows).round(2)
    ads = shown(rows, user=["ann", "bob"] * (rows // 2), price=price, click=1 * (random.random(rows) < price))
    items = {"item": ["i1", "i2", "i3"], "tags": ["a|b", "b", ""], "photo": ["1 0", "0 1", ""]}
    items["since"] = ["2023-01-01", "2023-11-14", "2023-01-01"]
    features = {"item": "id", "price": "number", "tags": "ids", "photo": "vector"}
    keys = {
        "features": features,
        "tables": [{"path": "items.csv", "key": "item", "time": "since"}],
        "history": {"delay": "1s"},
    }
    data = describe(folder, {"shown": ads, "items": items}, **keys)
    for name, config in {"joint": JOINT, "streaming": STREAMING}.items():
        main(train_arguments(data, folder / name, **config))
        shutil.rmtree(folder / name / "tensorboard")  # its files are named after the machine
    shutil.rmtree(folder / "streaming/checkpoints/10/arrays")  # one training state is enough
    main(["export", f"--workdir={folder}/streaming", f"--output={folder}/export"])
    (folder / "pipeline.yaml").write_text(PIPELINE)
    main(["campaign", f"--pipeline={folder}/pipeline.yaml", f"--workdir={folder}/campaign"])
    (folder / "campaign/report.html").unlink()
    experiment(folder)

    server = serving.load(folder / "streaming")
    state = server.update(server.new_state(), impressions={name: cells[:20:2] for name, cells in ads.items()})
    (folder / "state.bin").write_bytes(state.to_bytes())
    request = {
        "candidates": {"item": ["i2", "new"], "price": [0.1, 0.9]},
        "context": {"user": "ann", "time": START + 9999},
    }
    with tempfile.TemporaryDirectory() as scratch:
        main(["predict", f"--workdir={folder}/joint", f"--input={folder}/shown.csv", f"--output={scratch}/p.csv"])
        main(["campaign", f"--workdir={folder}/campaign", f"--score={folder}/shown.csv", f"--output={scratch}"])
        predicted, listed = (read_csv(Path(scratch) / name)["p_click"][::20] for name in ("p.csv", "click.csv"))
    served = server.score(**request, state=state)["p_click"].to_pylist()
    expected = {"config": JOINT, "request": request, "served": served, "predicted": predicted, "listed": listed}
    expected |= recommender(folder, ads) | service(folder, request)
    for marker in folder.rglob("commit_success.txt"):  # Orbax writes the folder's path there, and never reads it
        marker.write_text("")
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def experiment(folder):
    (folder / "experiment.py").write_text(f"def get_config(): return {TUNED}\n")
    main(["ablate", f"--config={folder}/experiment.py", f"--workdir={folder}/experiment"])
    for path in (folder / "experiment").iterdir():
        if path.is_file() and path.name != "results.json":  # the tables and figures follow from it
            path.unlink()


def recommender(folder, ads):
    """Its transitions are counted again when it opens."""
    events = {
        "user": [f"u{i // 10}" for i in range(400)],
        "time": ads["time"],
        "item": [i * i % 23 for i in range(400)],
    }
    keys = {"impressions": None, "features": None, "item": "item", "history": {"events": "events.csv"}}
    data = describe(folder / "next", {"events": events}, **keys, tasks={"next": {"kind": "next_item"}})
    flags = [f"--config.{key}" for key in ("model.width=4", "model.ffn=4", "model.window=4", "train.steps=10")]
    main(["train", f"--data={data}", f"--workdir={folder}/next/run", *flags])
    for part in ("tensorboard", "checkpoints"):
        shutil.rmtree(folder / "next/run" / part)
    asked = [{"user": "u0", "time": START + i, "item": item} for i, item in enumerate((4, 9))]
    return {"asked": asked, "recommended": serving.load(folder / "next/run").recommend(5, events=asked).to_pydict()}


def service(folder, request):
    body = {"candidates": [{"item": "i2", "price": 0.1}], "context": request["context"]}
    with in_a_thread(folder / "streaming", folder / "states.sqlite") as client:
        client(
            "/events", {"impressions": [{"user": "ann", "time": START + 9000, "item": "i2", "price": 1, "click": 1}]}
        )
        return {"body": body, "answer": client("/score", body)}


if __name__ == "__main__":
    make(Path(sys.argv[1]))

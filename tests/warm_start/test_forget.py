"""`train --init_from --forget`."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from hetero_mmoe import datasets
from hetero_mmoe.cli.main import main
from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.store import NAMES
from hetero_mmoe.errors import InputError
from hetero_mmoe.warm_start.earlier import Earlier
from hetero_mmoe.warm_start.erasure import read_users
from hetero_mmoe.warm_start.start import WarmStart
from tests.logs import START, describe, write_csv
from tests.next_item.test_next_item import NEXT
from tests.runs import contents, refusal, train_arguments
from tests.warm_start.test_warm_start import DAY, joined, warm

USERS = [f"{number:05}" for number in range(300)]
GONE = "00007"
TRACES = [GONE, f"phone of {GONE}", f"tag of {GONE}", f"town of {GONE}", f"note of {GONE}"]
KEYS = {
    "features": {"user": "id", "item": "id", "device": "id", "tags": "ids", "town": "id", "note": "id"},
    "tables": [{"path": "users.csv", "key": "user"}, {"path": "notes.csv", "key": ["user", "item"]}],
    "history": {"events": "events.csv", "features": ["item", "device", "tags"]},
    "item": "item",
}
SIDES = {
    "users": {"user": USERS, "town": [f"town of {user}" for user in USERS]},
    "notes": {"user": USERS, "item": ["i0"] * 300, "note": [f"note of {user}" for user in USERS]},
}


def log_of(day):
    """The user who goes has the day's last event, after every impression."""
    users = [*USERS, *USERS, GONE]
    rows = {"user": users, "item": [f"i{row // 300}" for row in range(601)]}
    rows |= {"device": [f"phone of {user}" for user in users], "tags": [f"a|tag of {user}" for user in users]}
    times = START + day * DAY + np.arange(601)
    clicks = np.random.default_rng(day).integers(2, size=601)
    return {"shown": rows | {"time": times, "click": clicks}, "events": rows | {"time": times + 1}}


def traces_in(folder):
    """The user's ids that any file has: as text, as a fingerprint, or as a number in JSON."""
    everything = b"".join(contents(folder).values())
    names = pq.read_table(next(folder.rglob(NAMES)))["text"].to_pylist()
    found = []
    for text, fingerprint in zip(TRACES, ids.of_texts(TRACES), strict=True):
        if text in names or fingerprint.tobytes() in everything or str(fingerprint).encode() in everything:
            found.append(text)
    return found


def test_it_leaves_no_trace_and_later_logs_bring_back_only_new_rows(tmp_path, capsys):
    settings = {"model.experts": "mlp", "model.encoder": "none", "model.embedding.vocabulary": True, "train.steps": 1}
    main(train_arguments(describe(tmp_path / "0", log_of(0) | SIDES, **KEYS), tmp_path / "monday", **settings))
    assert traces_in(tmp_path / "monday") == TRACES
    data = describe(tmp_path / "1", log_of(1) | SIDES, **KEYS)
    listed = write_csv(tmp_path / "gone.csv", {"user": [7, 99999]})  # a spreadsheet has taken the zeros
    warm(data, tmp_path / "monday", tmp_path / "tuesday", f"--forget={listed}")
    assert "Erased 1 of the 2 listed users" in capsys.readouterr().out
    assert traces_in(tmp_path / "tuesday") == []
    arguments = ["train", f"--data={data}", f"--workdir={tmp_path}/tuesday", f"--init_from={tmp_path}/monday"]
    assert "other data" in refusal(arguments, capsys)

    earlier = WarmStart(tmp_path / "tuesday").earlier
    again = datasets.load(str(describe(tmp_path / "2", joined(log_of(0), log_of(1)) | SIDES, **KEYS)), earlier=earlier)
    assert traces_in(again.path) == []
    assert len(again.events["user"]) == 1 + 2 * 598
    whole = describe(tmp_path / "3", joined(*map(log_of, range(3))) | SIDES, **KEYS)
    store = datasets.load(str(whole), earlier=Earlier(again, "", True))
    for table in (store.events, store.impressions):
        times = table["time"][table["user"] == ids.of_texts([GONE])[0]]
        assert len(times) == 3 and times.min() >= (START + 2 * DAY) * 10**6


@pytest.mark.parametrize(
    "keys", [NEXT | {"split": None}, {"time": None}, {"history": {"delay": "0s"}}], ids=["next", "no time", "shown"]
)
def test_the_learned_rows_of_earlier_models_go_too(tmp_path, keys):
    store = None
    for day in range(4):
        users = read_users([GONE], store) if day == 2 else np.zeros(0, np.uint64)
        log = log_of(day) if day < 3 else joined(log_of(0), log_of(2))
        log["shown"]["item"] = log["shown"]["time"]
        data = describe(tmp_path / str(day), log, **keys)
        store = datasets.load(str(data), earlier=store and Earlier(store, str(day), True, forget=users))
        saved = ArrayFolder(store.path, store.manifest["arrays"])
        assert day == 0 or len(saved.read("learned")["keys"]) + len(saved.read("learned_rows")["keys"]) > 400
        assert (GONE in traces_in(store.path)) == (day < 2)


def test_mistakes_are_named(trained, tmp_path, capsys):
    assert "need --init_from" in refusal(["train", f"--workdir={tmp_path}/w", "--forget=gone.csv"], capsys)
    with pytest.raises(InputError, match="user_id"):
        _ = WarmStart(trained, forget=write_csv(tmp_path / "gone.csv", {"17": ["18"]})).earlier
    assert len(WarmStart(trained, forget=[17, "17", 18]).earlier.forget) == 2

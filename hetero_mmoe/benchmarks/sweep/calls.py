"""Times calls from Python and over HTTP, in the folder of a scenario whose commands have run.

    python calls.py GROUP [PORT]

It writes calls.json. Another release may run this file, so it imports only names that the manual shows.
"""

import functools
import http.client
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.csv
import pyarrow.parquet as pq

Calls = dict[str, tuple[Callable[[], object], int]]
"""By name: a call, and the rows that the model scores in it."""

_SECONDS = 1
_FEWEST_REPEATS = 3
_HISTORY = 256
_NOW = 1_730_000_000  # after all the made-up logs


def list_ranker_calls(post: Callable[[str, Any], None] | None) -> Calls:
    import hetero_mmoe
    from hetero_mmoe import serving

    server = serving.load("work")
    ads = pq.read_table("../input/impressions.parquet", columns=["store_id", "distance_km"])[:500].to_pylist()
    context = {"user_id": "someone", "time_ms": 1000 * (_NOW + 10**6)}
    seconds = itertools.count(_NOW)

    def make_events(count: int) -> list[dict[str, Any]]:
        event = {"user_id": "someone", "action": "click"}
        return [event | {"store_id": ad["store_id"], "time_ms": 1000 * next(seconds)} for ad in ads[:count]]

    events = make_events(_HISTORY)
    calls: Calls = {
        "serving.load": (lambda: serving.load("work"), 0),
        "score 1, from events": (lambda: server.score(ads[:1], context, events=events), 1),
        "rank 500, from events": (lambda: server.rank(ads, context, events=events), 500),
    }
    state = server.update(server.new_state(), events)
    later = make_events(1)
    calls["score 1, from a state"] = (lambda: server.score(ads[:1], context, state=state), 1)
    calls["rank 500, from a state"] = (lambda: server.rank(ads, context, state=state), 500)
    calls["update with 1 event"] = (lambda: server.update(state, later), 0)
    if hasattr(hetero_mmoe, "load"):  # not in the first releases
        model = hetero_mmoe.load("work")
        rows = pq.read_table("../input/later_impressions.parquet")[:500]
        calls["hetero_mmoe.load"] = (lambda: hetero_mmoe.load("work"), 0)
        calls["Model.predict, 500"] = (lambda: model.predict(rows), 500)
        calls["Model.explain, 1"] = (lambda: model.explain(rows[:1]), 1)
    if post:
        post("/events", {"events": events})
        calls["POST /score, 1"] = (lambda: post("/score", {"candidates": ads[:1], "context": context}), 1)
        calls["POST /rank, 500"] = (lambda: post("/rank", {"candidates": ads, "context": context}), 500)
        calls["POST /events, 1"] = (lambda: post("/events", {"events": make_events(1)}), 0)
    return calls


def list_recommender_calls(post: Callable[[str, Any], None] | None) -> Calls:
    from hetero_mmoe import serving

    server = serving.load("export")
    events = [{"user": 1, "time": _NOW + i, "item": 7 * i} for i in range(50)]
    state = server.update(server.new_state(), events)
    calls: Calls = {
        "serving.load": (lambda: serving.load("export"), 0),
        "recommend, from a state": (lambda: server.recommend(10, state=state), 1),
        "recommend, from events": (lambda: server.recommend(10, events=events), 1),
    }
    if hasattr(server, "similar"):  # not in the first releases
        calls["similar"] = (lambda: server.similar(7), 1)
    if post:
        calls["POST /recommend"] = (lambda: post("/recommend", {"user": 1, "k": 10}), 1)
    return calls


def list_table_calls(_: object) -> Calls:
    import hetero_mmoe
    from hetero_mmoe.selection import select

    table = pyarrow.csv.read_csv("../input/customers.csv")
    calls: Calls = {
        f"select, {name}": (functools.partial(select, table, "churned", 20, method=name), 0) for name in ("FCQ", "MID")
    }
    if hasattr(hetero_mmoe, "fit"):  # not in the first releases
        features = {name: "number" for name in table.column_names if name.startswith("count_")}
        description = {"impressions": table, "features": features, "tasks": {"churn": {"label": "churned"}}}
        calls["hetero_mmoe.fit, 20 steps"] = (lambda: hetero_mmoe.fit(description, config={"train.steps": 20}), 0)
    return calls


def _post(connection: http.client.HTTPConnection, path: str, body: Any) -> None:
    connection.request("POST", path, json.dumps(body))
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        sys.exit(f"POST {path} had the status {response.status}: {answer.decode()}")


def _time(call: Callable[[], object]) -> float:
    """Returns the median. The first call compiles, and does not count."""
    call()
    times: list[float] = []
    while len(times) < _FEWEST_REPEATS or sum(times) < _SECONDS:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main(group: str, port: str = "") -> None:
    connection = http.client.HTTPConnection("127.0.0.1", int(port or 0))
    post = functools.partial(_post, connection) if port else None
    list_calls = {"ranker": list_ranker_calls, "recommender": list_recommender_calls, "table": list_table_calls}[group]
    timed = {}
    for name, (call, rows) in list_calls(post).items():
        connection.close()  # the service drops an idle one. The next request opens another
        timed[name] = {"seconds": _time(call), "rows": rows}
    Path("calls.json").write_text(json.dumps(timed))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The next_item task, from a description to a recommendation."""

import itertools
import json
import math

import jax
import numpy as np
import pytest

from hetero_mmoe import serving
from hetero_mmoe.cli.main import main
from hetero_mmoe.config import default_config, fill_defaults, resolve
from hetero_mmoe.data import ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.catalogue import find_training_events
from hetero_mmoe.next_item.fitting import fit_recommender
from hetero_mmoe.next_item.job import NextItemJob
from hetero_mmoe.next_item.loss import sampled_softmax_loss
from hetero_mmoe.next_item.negatives import compute_expected_draws
from hetero_mmoe.next_item.past_items import count_past_items
from hetero_mmoe.next_item.settings import choose_next_item_settings
from hetero_mmoe.next_item.transitions import count_transitions
from hetero_mmoe.storage.workdir import Workdir
from tests.logs import START, describe, prepared, read_csv, write_csv
from tests.runs import refusal
from tests.services import in_a_thread

NEXT = {"impressions": None, "features": None, "item": "item", "calendar": [], "history": {"events": "events.csv"}}
NEXT |= {"tasks": {"next": {"kind": "next_item"}}, "split": "leave_one_out"}
SMALL = {"model.width": 16, "model.ffn": 16, "model.window": 8, "model.reads": 1, "data.history_length": 32}
SMALL |= {"train.steps": 150, "train.eval_every": 75, "train.negatives": 64, "train.learning_rate": 0.01}


def columns(rows, names=("user", "time", "item", "action")):
    return dict(zip(names, zip(*rows, strict=True), strict=False))


def trained_on(folder, files, settings=(), **keys):
    flags = [f"--config.{key}={value}" for key, value in (SMALL | dict(settings)).items()]
    main(["train", f"--data={describe(folder, files, **NEXT | keys)}", f"--workdir={folder}/run", *flags])
    return json.loads((folder / "run/metrics.json").read_text())


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Users move on from one of 10 aisles to the next, and take baskets of two. No one has bought an item `new…`."""
    folder, random, rows = tmp_path_factory.mktemp("shop"), np.random.default_rng(0), []
    for user in range(300):
        for visit in range(1 + user % 9):
            basket = random.choice(30, 2, replace=False) * 10 + (user + visit) % 10
            rows += [(f"u{user}", START + 3600 * visit + user, f"{item:03}") for item in basket]
    items = {
        "item": [*(f"{i:03}" for i in range(300)), *(f"=new{i}" for i in range(10))],
        "aisle": list(range(10)) * 31,
    }
    keys = {"features": {"aisle": "id"}, "tables": [{"path": "items.csv", "key": "item"}]}
    results = trained_on(folder, {"events": columns(rows), "items": items}, **keys)
    return folder, rows, results, serving.load(folder / "run")


def events_of(rows, user, before=math.inf):
    return [{"user": who, "time": time, "item": item} for who, time, item in rows if who == user and time < before]


def test_it_learns_the_order_of_the_aisles_which_popularity_cannot(shop):
    results = shop[2]
    assert results["test"]["next"]["rows"] == 600
    assert results["test"]["next"]["hr@10"] > 0.2 > 0.08 > results["baselines"]["test"]["popularity"]["next"]["hr@10"]
    assert not results["warnings"]


def test_the_metrics_are_those_of_a_slow_loop_over_requests(shop):
    _, rows, results, server = shop
    last, ranks, popular, commonest = {user: time for user, time, _ in rows}, [], [], []
    training = [item for user, time, item in rows if time < last[user] - 3600]
    catalogue = server.recommend(1000)["item"].to_pylist()
    counts = np.array([training.count(item) for item in catalogue])
    for user, time in last.items():
        found = server.recommend(1000, events=(earlier := events_of(rows, user, time))).to_pydict()
        scores = dict(zip(found["item"], found["score"], strict=True))
        own = counts + 1000 * np.array([sum(event["item"] == item for event in earlier) for item in catalogue])
        for target in (event["item"] for event in events_of(rows, user)[len(earlier) :]):
            ranks.append(sum(score >= scores[target] for score in scores.values()))
            popular.append((counts >= counts[catalogue.index(target)]).sum())
            commonest.append((own >= own[catalogue.index(target)]).sum())
    found = {"model": results["test"], **results["baselines"]["test"]}
    for name, slow in {"model": ranks, "popularity": popular, "own commonest": commonest}.items():
        gains = [(rank <= 10, (rank <= 10) / math.log2(rank + 1), 1 / rank) for rank in slow]
        fast = [found[name]["next"][key] for key in ("hr@10", "ndcg@10", "mrr")]
        assert fast == pytest.approx(np.mean(gains, axis=0), abs=1e-3 if name == "model" else 1e-9)


def test_a_state_an_export_and_the_command_recommend_the_same(shop, tmp_path):
    folder, rows, _, server = shop
    events = events_of(rows, "u8")
    expected = server.recommend(5, events=events[::-1]).to_pydict()
    main(["export", f"--workdir={folder}/run", f"--output={tmp_path}/export"])
    state = server.update(server.update(server.new_state(), events[:6]), events[6:])
    exported = serving.load(tmp_path / "export")
    users = write_csv(tmp_path / "users.csv", {"user": ["stranger", "u8", "u8"]})
    main(["recommend", f"--workdir={folder}/run", f"--output={tmp_path}/top.csv", "--k=5", f"--users={users}"])
    written = read_csv(tmp_path / "top.csv")
    assert written["user"] == ["stranger"] * 5 + ["u8"] * 5 and written["rank"] == list("1234512345")
    assert written["item"][:5] == server.recommend(5)["item"].to_pylist()
    for found in (
        server.recommend(5, state=state).to_pydict(),
        exported.recommend(5, state=exported.load_state(state.to_bytes())).to_pydict(),
        {name: [cell.removeprefix("'") for cell in cells[5:]] for name, cells in written.items()},
    ):
        assert found["item"] == expected["item"]
        np.testing.assert_allclose(np.float32(found["score"]), expected["score"], rtol=1e-3)


def test_an_item_with_no_event_is_recommended_by_its_fields_and_stays_text_in_a_spreadsheet(shop, tmp_path):
    events = write_csv(tmp_path / "e.csv", columns([("ann", START, "013"), ("ann", START + 3600, "024")]))
    main(["recommend", f"--workdir={shop[0]}/run", f"--output={tmp_path}/top.csv", "--k=45", f"--events={events}"])
    assert [item for item in read_csv(tmp_path / "top.csv")["item"] if "new" in item][:1] == ["'=new5"]


def test_a_newer_table_brings_new_items_and_takes_away_those_that_it_no_longer_lists(shop, tmp_path):
    folder, events = shop[0], [("ann", START, "013"), ("ann", START + 3600, "024")]
    items = read_csv(folder / "items.csv")
    table = write_csv(
        tmp_path / "today.csv", {"item": [*items["item"][1:], "opened"], "aisle": [*items["aisle"][1:], 5]}
    )
    flags = [
        f"--workdir={folder}/run",
        f"--table=items={table}",
        f"--events={write_csv(tmp_path / 'e.csv', columns(events))}",
    ]
    main(["recommend", *flags, f"--output={tmp_path}/top.csv", "--k=999"])
    listed = read_csv(tmp_path / "top.csv")
    assert listed["item"].index("opened") < 45 and "000" not in listed["item"]
    with in_a_thread(folder / "run", tmp_path / "states.sqlite", {"items": table}) as client:
        client("/events", {"events": events_of(events, "ann")})
        answer = client("/recommend", {"user": "ann", "k": 999})
        for path, own in client("/openapi.json")["paths"].items():
            if path in ("/events", "/recommend"):
                client(path, own["post"]["requestBody"]["content"]["application/json"]["example"])
    assert answer["history"] == 2
    np.testing.assert_allclose([row["score"] for row in answer["rows"]], np.float32(listed["score"]), rtol=1e-3)


def test_the_neighbours_of_a_history_are_those_of_a_slow_loop(tmp_path):
    random = np.random.default_rng(0)
    walks = {user: random.integers(12, size=3 + user % 11).tolist() for user in range(40)}
    rows = [(user, START + i, item) for user, walk in walks.items() for i, item in enumerate(walk)]
    found = count_transitions(prepared(tmp_path, {"events": columns(rows)}, **NEXT))
    counts, pairs = np.bincount([x for walk in walks.values() for x in walk[:-2]]), np.zeros((12, 12, 3))
    for walk in (walk[:-2] for walk in walks.values()):  # no validation or test event counts
        for (i, a), (j, b) in itertools.combinations(enumerate(walk), 2):
            strength = (a != b and j - i <= 8) / (j - i) / ((counts[a] + 3) * (counts[b] + 3)) ** 0.25
            pairs[a, b, int(j - i > 1)] += strength
            pairs[b, a, 2] += strength
    names, times = ids.of_texts([str(item) for item in range(12)]), np.array([1, 2, 3, 3])
    own = count_past_items(times * 0, names[[7, 2, 4, 9]], times, np.arange(1, 5), times > 0)
    _, neighbours, strengths = found.find_neighbours(own)
    expected = np.log1p(10 * np.hstack([pairs[4] + pairs[9], pairs[2] / 3 + pairs[7] / 4]))
    np.testing.assert_allclose(
        strengths, expected[[names.tolist().index(x) for x in found.items[neighbours]]], rtol=1e-5
    )
    assert len(neighbours) == 12


def test_the_report_and_the_commands_that_do_not_apply(shop, trained, tmp_path, capsys):
    main(["evaluate", f"--workdir={shop[0]}/run"])
    assert json.loads((shop[0] / "run/evaluation.json").read_text())["test"] == shop[2]["test"]
    assert all(x in (shop[0] / "run/report.html").read_text() for x in ("HR@10", "popularity", "own commonest", "rare"))
    output = f"--output={tmp_path}/a.csv"
    assert "Use `recommend`" in refusal(["predict", f"--workdir={shop[0]}/run", "--input=x.csv", output], capsys)
    assert "Use `predict`" in refusal(["recommend", f"--workdir={trained}", output], capsys)
    with pytest.raises(InputError, match="several of 'user'"):
        shop[3].recommend(events=events_of(shop[1], "u1") + events_of(shop[1], "u2"))


def test_random_items_score_at_chance_even_where_a_basket_holds_one_twice(tmp_path):
    random = np.random.default_rng(1)
    rows = [(user, START + visit, random.integers(100)) for user in range(1000) for visit in range(5)]
    tasks = {"next": {"kind": "next_item", "repeats": False}}
    results = trained_on(tmp_path, {"events": columns(rows * 2)}, {"model.attention": "mha"}, tasks=tasks)
    assert results["test"]["next"]["hr@10"] == pytest.approx(10 / 96, abs=0.03)
    events = events_of(rows, 0)
    offered = serving.load(tmp_path / "run").recommend(1000, events=events)["item"].to_pylist()
    assert sorted(map(int, offered)) == sorted(set(range(100)) - {event["item"] for event in events})


@pytest.mark.slow
def test_where_users_repeat_themselves_it_is_level_with_their_own_commonest_items(tmp_path):
    random = np.random.default_rng(0)
    liked = random.integers(2000, size=(200, 8))
    rows = [(user, START + 9000 * visit, random.choice(liked[user])) for user in range(200) for visit in range(30)]
    results = trained_on(tmp_path, {"events": columns(rows)}, split=None)
    assert (
        results["test"]["next"]["hr@10"] >= results["baselines"]["test"]["own commonest"]["next"]["hr@10"] - 0.01 > 0.9
    )


def test_leave_one_out_takes_whole_instants_of_the_engagements_to_predict(tmp_path):
    rows = [("u", 1, "a", "order"), ("u", 2, "b", "view"), ("u", 3, "b", "order"), ("u", 4, "c", "order")]
    rows += [("u", 4, "d", "order"), ("u", 5, "a", "order"), ("u", 6, "e", "view")]
    keys = {"history": {"events": "events.csv", "engagement": "action"}}
    keys["tasks"] = {"next": {"kind": "next_item", "engagement": "order", "repeats": False}}
    store = prepared(tmp_path, {"events": columns(rows)}, **NEXT | keys)
    items = store.texts(store.impressions["f0"]).to_pylist()
    assert [sorted(items[store.rows(split)]) for split in ("train", "valid", "test")] == [["a"], ["b"], ["c", "d"]]
    assert store.history_lengths(slice(None)).tolist() == [0, 2, 3, 3]
    assert len(store.catalogue) == 5
    keys["tasks"]["next"]["engagement"] = "Order"
    with pytest.raises(InputError, match=r"has 'Order', and no event does. Did you mean 'order'"):
        prepared(tmp_path, {"events": columns(rows)}, **NEXT | keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"item": None}, "`item` is required"),
        ({"tables": [{"path": "items.csv", "key": "item", "time": "since"}]}, "needs a `split` by time"),
        ({"history": None}, "`history.events` is required"),
        ({"split": "leave-one-out"}, "It takes `leave_one_out`"),
        ({"tasks": {"next": {"kind": "next_item", "label": "y"}}}, "`tasks.next.label` is not for"),
        ({"tasks": {"next": {"kind": "next_item", "engagement": "order"}}}, "needs `history.engagement`"),
        ({"tasks": {"click": {"label": "y"}}}, "`impressions` is required"),
    ],
)
def test_mistakes_in_a_description_are_named(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, {}, **NEXT | keys)


def test_a_setting_replaces_what_the_task_chooses_even_if_it_is_the_rankers_default(tmp_path):
    store, written = prepared(tmp_path, {"events": columns([("u", i, i) for i in range(9)])}, **NEXT), default_config()
    assert fill_defaults(resolve(written), choose_next_item_settings(store, resolve(written))).model.width == 64
    written.model.width = 32
    assert fill_defaults(resolve(written), choose_next_item_settings(store, resolve(written))).model.width == 32
    with pytest.raises(InputError, match=r"model.encoder does not go with"):
        choose_next_item_settings(store, resolve({"model.encoder": "none"}))


def feed_of(store):
    config = fill_defaults(resolve({}), choose_next_item_settings(store, resolve({})))
    return NextItemJob(Workdir(store.path, config, fit_recommender(store, config), store)).feed


@pytest.mark.parametrize("repeats", [True, False])
def test_a_negative_is_skipped_if_it_is_the_target_or_may_not_come_again(tmp_path, repeats):
    random = np.random.default_rng(0)
    rows = [(user, START + i // 2, item) for user in range(9) for i, item in enumerate(random.permutation(40)[:12])]
    tasks = {"next": {"kind": "next_item", "repeats": repeats}}
    store = prepared(tmp_path, {"events": columns(rows)}, **NEXT | {"tasks": tasks})
    events, (user, time, item) = find_training_events(store), (store.events[name] for name in ("user", "time", "f0"))
    found = feed_of(store).negatives.find_skipped(
        events, ids.positions(store.catalogue, item[events]), np.arange(len(store.catalogue))
    )
    for event, skipped in zip(events, found, strict=True):
        had = [] if repeats else item[(user == user[event]) & (time < time[event])]
        assert set(store.catalogue[skipped]) == {item[event], *had}


def test_the_vector_of_a_new_user_is_trained_even_if_every_target_follows_an_event(tmp_path):
    rows = [(user, START + i, i, "order" if i else "view") for user in range(40) for i in range(5)]
    keys = {"history": {"events": "events.csv", "engagement": "action"}}
    keys["tasks"] = {"next": {"kind": "next_item", "engagement": "order"}}
    (examples,) = feed_of(prepared(tmp_path, {"events": columns(rows)}, **NEXT | keys)).load(0)
    assert 0.03 < (examples.batch.cutoff[examples.weight > 0] == 0).mean() < 0.25


def test_sampled_negatives_estimate_the_softmax_over_all_items():
    random = np.random.default_rng(0)
    users, items = random.normal(size=(2, 4)).astype(np.float32), random.normal(size=(50, 4)).astype(np.float32)
    exact = -np.diag(jax.nn.log_softmax(users @ items.T)[:, :2])

    def loss(drawn, draws):
        is_own, log_draws = np.arange(2)[:, None] == drawn[None], np.log(draws[drawn], dtype=np.float32)
        return np.asarray(sampled_softmax_loss(users, items[np.r_[0, 1, drawn]], is_own, log_draws))

    np.testing.assert_allclose(loss(np.arange(50), compute_expected_draws(np.ones(50), 64)), exact, rtol=1e-5)
    draws = compute_expected_draws(np.arange(1.0, 51) ** -1, 20)
    assert draws.sum() == pytest.approx(20) and draws.max() == 1
    odds = [
        np.expm1(loss(np.searchsorted(draws.cumsum(), np.arange(20) + random.random(20)), draws)) for _ in range(400)
    ]
    np.testing.assert_allclose(np.mean(odds, axis=0), np.expm1(exact), rtol=0.1)

import datetime
import shutil

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash

import hetero_mmoe
from hetero_mmoe.cli.main import main
from hetero_mmoe.data.batching.stream_batches import ChunkShape
from hetero_mmoe.errors import InputError
from hetero_mmoe.scoring import scorer, state_scan
from hetero_mmoe.serving import OutOfOrderError, live
from hetero_mmoe.serving.predict import predict
from hetero_mmoe.storage.saved_model import load_best_model
from hetero_mmoe.storage.workdir import open_workdir
from tests.logs import START, read_csv
from tests.serving.shop import DELAY, NO_PAST, numbers

NOW = {"user": "ann", "time": START + 10**5}
ADS = [{"item": item, "price": 0.1 * item} for item in range(6)]


def event(seconds, **cells):
    return {"user": "ann", "time": START + seconds, "item": 3, "action": "view"} | cells


@pytest.mark.parametrize("encoder", ["joint", "streaming", pytest.param("counting", marks=pytest.mark.slow)])
def test_raw_events_or_the_workdirs_log_give_the_scores_of_predict(shop, request, encoder):
    _, server, expected = request.getfixturevalue(encoder)
    earliest = min(range(400), key=lambda row: shop.ads[row]["time"])
    gaps_without_history = []
    for row in [earliest, *range(25)]:
        rows, ads, context = shop.request(row)
        found = server.score(ads, context, events=shop.events, impressions=shop.ads)
        np.testing.assert_allclose(numbers(found), expected[rows], atol=1e-5)
        np.testing.assert_allclose(numbers(server.score(ads, context)), expected[rows], atol=1e-5)
        ranked = server.rank(ads, context)
        np.testing.assert_allclose(numbers(ranked), expected[rows][ranked["row"]], atol=1e-5)
        gaps_without_history.append(np.abs(numbers(server.score(ads, context, **NO_PAST)) - expected[rows]).max())
    assert np.median(gaps_without_history) > 1e-3


@pytest.mark.parametrize("model", ["streaming", pytest.param("whole_life", marks=pytest.mark.slow)])
def test_a_state_kept_as_bytes_from_request_to_request_gives_the_scores_of_predict(shop, request, model):
    _, server, expected = request.getfixturevalue(model)
    saved, own = [server.new_state().to_bytes()], [row for row, ad in enumerate(shop.ads) if ad["user"] == "7"]
    for row in sorted(own, key=lambda row: shop.ads[row]["time"]):
        rows, ads, context = shop.request(row)
        state = server.load_state(saved[-1])
        state = server.update(state, **shop.past("7"), before=context["time"] - DELAY, late="skip")
        np.testing.assert_allclose(numbers(server.score(ads, context, state=state)), expected[rows], atol=1e-5)
        saved.append(state.to_bytes())
    assert state.events > 300
    assert 3 * len(saved[0]) < len(saved[-1]) < sum(array.nbytes for part in state.parts for array in part)


@pytest.mark.parametrize("model", ["streaming", "whole_life"])
@pytest.mark.slow
def test_long_histories_take_other_pieces_to_the_same_scores(shop, request, model, tmp_path, monkeypatch):
    workdir, _, expected = request.getfixturevalue(model)
    monkeypatch.setattr(scorer, "_LONGEST_PASS", 96)
    monkeypatch.setattr(scorer, "SHAPE_FOR_LONG_HISTORIES", ChunkShape(streams=1, events=48, histories=16))
    predict(workdir, str(shop.folder / "shown.csv"), tmp_path / "out.csv")
    found = np.array(list(read_csv(tmp_path / "out.csv").values()), float).T
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_steps_that_read_no_row_are_joined_on_the_way_to_the_same_scores(shop, streaming, monkeypatch):
    workdir, _, expected = streaming
    monkeypatch.setattr(scorer, "_LONGEST_PASS", 48)
    monkeypatch.setattr(scorer, "SHAPE_FOR_LONG_HISTORIES", ChunkShape(streams=1, events=16, histories=4))
    monkeypatch.setattr(state_scan, "_FEWEST_JOINED_STEPS", 1)
    advance = state_scan.StateScan._advance_states
    traced = []
    monkeypatch.setattr(state_scan.StateScan, "_advance_states", lambda *given: traced.append(1) or advance(*given))
    np.testing.assert_allclose(numbers(hetero_mmoe.load(workdir).predict(shop.ads[:8])), expected[:8], atol=1e-5)
    assert traced


@pytest.mark.slow
def test_the_report_shows_the_window(streaming, tmp_path):
    main(["evaluate", f"--workdir={(workdir := shutil.copytree(streaming[0], tmp_path / 'w'))}"])
    assert (workdir / "evaluation.json").read_text().count('"age_s"') == 6


def polars_categories(rows):
    pl = pytest.importorskip("polars")
    return pl.DataFrame(rows).with_columns(pl.col("item").cast(pl.String).cast(pl.Categorical))


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
        lambda rows: {name: np.array([row[name] for row in rows]) for name in rows[0]},
        lambda rows: [{f" {name.upper()}": str(cell) for name, cell in row.items()} for row in rows],
        lambda rows: [row | {"item": [int, float, str][i % 3](row["item"])} for i, row in enumerate(rows)],
        lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)).astype({"item": "category"}).assign(x=object()),
        lambda rows: pa.concat_tables([pa.Table.from_pylist([row]) for row in rows]),
        polars_categories,
    ],
    ids=["lists", "arrays", "text", "mixed types", "pandas", "arrow", "polars"],
)
def test_every_form_of_table_gives_the_same(streaming, form):
    server, events = streaming[1], [event(0), event(5, item=2), event(9, item=0)]
    assert server.score(form(ADS), NOW, events=form(events), impressions=[]) == server.score(
        ADS, NOW, events=events, impressions=[]
    )


def test_a_candidate_may_bring_its_own_context_and_side_columns(streaming):
    server, when = streaming[1], datetime.datetime.fromtimestamp(NOW["time"], datetime.UTC)
    assert server.score([ad | NOW | {"time": when} for ad in ADS], events=event(0), impressions=[]) == server.score(
        ADS, NOW, events=[event(0)], impressions=[]
    )
    plain, tagged = (
        server.score({"item": "new", "price": None} | more, NOW) for more in ({}, {"tags": list(range(9))})
    )
    assert plain != tagged


def test_a_column_of_mixed_times_or_missing_values_is_read_cell_by_cell(streaming):
    server, plain = streaming[1], [event(6400), event(7000, item=None), event(8000)]
    day, aware = "2023-11-15 00:00:00", datetime.datetime.fromtimestamp(START + 7000, datetime.UTC)
    expected = server.update(server.new_state(), plain).to_bytes()
    for times in ([START + 6400, aware, START + 8000], [day, aware.replace(tzinfo=None), str(START + 8000)]):
        mixed = {"user": ["ann"] * 3, "time": times, "item": [3, pd.NA, "3"], "action": ["view"] * 3}
        assert server.update(server.new_state(), mixed).to_bytes() == expected


def test_polars_lists_and_datetimes_read_as_pythons_do(streaming):
    when = datetime.datetime.fromtimestamp(NOW["time"], datetime.UTC)
    ads = [ad | {"user": NOW["user"], "time": when, "tags": ["1", "x"], "photo": [0.5, 1.0, 2.0]} for ad in ADS]
    assert streaming[1].score(pytest.importorskip("polars").DataFrame(ads)) == streaming[1].score(ads)


def test_a_pandas_row_is_a_row_and_a_user_with_none_of_the_events_has_no_history(streaming):
    server, other = streaming[1], event(0, user="bob")
    expected = server.score(ADS[1], NOW, **NO_PAST)
    assert server.score(pd.Series(ADS[1]), pd.Series(NOW), events=other, impressions=[]) == expected


@pytest.mark.parametrize("user", ["a stranger", None])
def test_a_user_who_is_not_in_the_log_has_no_history(streaming, user):
    context = NOW | {"user": user}
    assert streaming[1].score(ADS, context) == streaming[1].score(ADS, context, **NO_PAST)


def test_any_number_of_candidates_takes_one_of_a_few_compilations(streaming, caplog):
    server, many = streaming[1], [{"item": 3, "price": i / 3000} for i in range(3000)]
    expected = numbers(server.score(many, NOW))
    with jax.log_compiles():
        for count in (0, 1, 2, 5, 8, 300, 511, 513, 2999):
            np.testing.assert_allclose(numbers(server.score(many[:count], NOW)), expected[:count], atol=1e-6)
    assert sum("Compiling" in message for message in caplog.messages) <= 1


@pytest.mark.parametrize("model", ["joint", "streaming"])
def test_a_cell_with_more_ids_than_training_saw_compiles_nothing_new(model, request, caplog):
    server = live.open_live(request.getfixturevalue(model)[0])

    def scores(tags):
        cell = {"tags": list(range(tags))}
        return server.score([ADS[0] | cell], NOW, events=[event(0) | cell], impressions=[])

    usual = scores(1)
    with jax.log_compiles():
        assert scores(15) != usual
    assert not any("Compiling" in message for message in caplog.messages)


@pytest.mark.parametrize("size", [1e8, 3e38])
def test_a_huge_vector_has_finite_scores(joint, size):
    ads, events = [ADS[0] | {"photo": [size, -size, 0]}], [event(0, photo=[size] * 3)]
    assert np.isfinite(numbers(joint[1].score(ads, NOW, events=events, impressions=[]))).all()


def test_a_model_that_gives_nan_is_refused_and_nothing_is_written(shop, joint, tmp_path, monkeypatch):
    params = {path: x * np.nan for path, x in load_best_model(joint[0]).items()}
    for module in ("predict", "live"):
        monkeypatch.setattr(f"hetero_mmoe.serving.{module}.load_best_model", lambda _: params)
    with pytest.raises(InputError, match="not a number"):
        live.open_live(joint[0]).score(ADS, NOW)
    with pytest.raises(InputError, match="not a number"):
        predict(joint[0], str(shop.folder / "shown.csv"), tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())


def test_ranking_by_a_task_or_by_expected_revenue(streaming):
    server, bids = streaming[1], np.array([0, 5, 1, 0, 9, 2.5])
    ads = [ad | {"bid": bid} for ad, bid in zip(ADS, bids, strict=True)]
    click, order = numbers(server.score(ads, NOW)).T
    for options, value in [
        ({}, click),
        ({"by": "order"}, order),
        ({"bid": "bid"}, bids * click * order),
        ({"bid": "bid", "by": "click"}, bids * click),
    ]:
        ranked = server.rank(ads, NOW, **options).to_pydict()
        assert ranked["row"] == sorted(range(6), key=lambda row, value=value: -value[row])
        np.testing.assert_allclose([ranked["value"], ranked["p_order"]], [value[ranked["row"]], order[ranked["row"]]])
    assert server.rank([], NOW, bid="bid").column_names == ["row", "value", "p_click", "p_order"]


def test_a_late_event_or_an_early_request_is_refused_and_changes_nothing(streaming):
    server = streaming[1]
    state = server.update(server.new_state(), [event(50), event(0)])
    saved = state.to_bytes()
    for seconds in (49, 50):
        with pytest.raises(OutOfOrderError, match="not later than the state's latest"):
            server.update(state, [event(seconds), event(51)])
    assert (
        server.update(state, [event(50), event(51)], late="skip").to_bytes()
        == server.update(state, event(51)).to_bytes()
    )
    with pytest.raises(OutOfOrderError, match="less `delay`"):
        server.score(ADS, NOW | {"time": START + 50 + DELAY}, state=state)
    assert len(server.score(ADS, NOW | {"time": START + 51 + DELAY}, state=state)) == 6
    assert state.to_bytes() == saved


def test_an_event_from_the_future_is_refused_and_does_not_block_the_state(streaming):
    server, far = streaming[1], event(0) | {"time": "2100-01-01 10:00:00"}
    state = server.update(server.new_state(), [event(0)])
    for late in ("refuse", "skip"):
        with pytest.raises(InputError, match=r"2100-01-01.*in the future.*pass `before`"):
            server.update(state, [event(60), far], late=late)
    assert server.update(state, [event(60), far], before=START + 120).events == 2


def test_a_state_of_another_model_or_release_or_a_damaged_one_is_refused(streaming):
    workdir, server, _ = streaming
    saved, params = server.new_state().to_bytes(), load_best_model(workdir)
    other = live.build_server(open_workdir(workdir), params | {"encoder/read/key": params["encoder/read/key"] + 1})
    for use in (lambda: other.load_state(saved), lambda: other.update(server.new_state(), event(0))):
        with pytest.raises(InputError, match="another model"):
            use()
    with pytest.raises(InputError, match="format version 3"):
        server.load_state(saved[:4] + b"\3" + saved[5:])
    with pytest.raises(InputError, match="wrong size"):
        server.load_state(saved[:-12] + xxhash.xxh3_64_digest(saved[:-12]))
    for at in np.random.default_rng(0).integers(len(saved), size=100).tolist() + list(range(60)):
        for damaged in (saved[:at], saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :]):
            with pytest.raises(InputError):
                server.load_state(damaged)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, state: s.score([{"item": 1}], NOW), "candidates has no column 'price'"),
        (lambda s, state: s.score([*ADS, {"item": 1, "price": "dear"}], NOW), "row 7, column 'price': 'dear'"),
        (lambda s, state: s.score({"item": [1, 2], "price": [1]}, NOW), "1 to 2 cells"),
        (lambda s, state: s.score("ads.csv", NOW), "cannot be a str"),
        (lambda s, state: s.score([ADS[0] | NOW], NOW), "and `context` have"),
        (lambda s, state: s.score([ADS[0] | NOW, ADS[0] | NOW | {"user": "bob"}]), "one user and one time"),
        (lambda s, state: s.score(ADS, NOW, events=event(0)), "both `events` and `impressions`"),
        (lambda s, state: s.score(pd.DataFrame(ADS).to_dict(), NOW), "is a dict or a set"),
        (lambda s, state: s.score(ADS, NOW, events=event(0), state=state), "not both"),
        (lambda s, state: s.score(ADS, NOW | {"user": "bob"}, state=state), "that of another 'user'"),
        (lambda s, state: s.score(ADS, NOW, state=state.to_bytes()), "load_state"),
        (lambda s, state: s.update(state, event(9, user="bob")), "one user's"),
        (lambda s, state: s.update(state, event(9, user=None)), "1 events have no 'user'"),
        (lambda s, state: s.rank(ADS, NOW, by="clicks"), "Did you mean 'click'"),
        (lambda s, state: s.rank([ADS[0] | {"bid": -1}], NOW, bid="bid"), "is not a bid"),
    ],
)
def test_a_mistake_is_named(streaming, call, message):
    server = streaming[1]
    with pytest.raises(InputError, match=message):
        call(server, server.update(server.new_state(), event(0)))


def test_a_joint_model_has_no_state(joint):
    with pytest.raises(InputError, match=r"model\.encoder=streaming"):
        joint[1].new_state()

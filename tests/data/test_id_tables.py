import numpy as np
import pytest

from hetero_mmoe.batch import Field
from hetero_mmoe.config import resolve
from hetero_mmoe.data.decisions import describe_decisions, list_decisions
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.data.id_tables import Usage, choose_tables, count_megabytes
from hetero_mmoe.data.tally import count_ids
from tests.logs import prepared, shown

ROWS = 30_000


def log(folder, click_every):
    """In the training rows, a store has 80 rows and an ad has 8."""
    columns = {"store": [i % 300 for i in range(ROWS)], "item": [i % 3000 for i in range(ROWS)]}
    clicks = [int(i % click_every == 0) for i in range(ROWS)]
    return prepared(folder, {"shown": shown(ROWS, **columns, click=clicks)}, features={"store": "id", "item": "id"})


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return log(tmp_path_factory.mktemp("log"), click_every=2)


def tables(store, settings=None):
    config = resolve(settings or {})
    return list_decisions(fit(store, config), config)["tables"]


def test_each_field_gets_a_size_and_a_schedule_of_its_own(store):
    found = tables(store)
    assert [(t["ids"], t["buckets"], t["restarts"]) for t in found.values()] == [
        (300, 4096, False),
        (3000, 2**15, True),
    ]
    assert found["store"]["l2"] > found["item"]["l2"]
    first, second = describe_decisions(list_decisions(fit(store), resolve({})))
    assert first.startswith("Table of store: 300 ids in 4,096 x 32 (0.5 MB), kept across epochs")
    assert "restarted with each epoch" in second


def test_rows_without_clicks_do_not_make_a_table_worth_keeping(tmp_path):
    assert tables(log(tmp_path, click_every=23))["store"]["restarts"]


def test_hundreds_of_rows_do_however_rare_the_clicks():
    (field,) = choose_tables([Field("user", "id", 1000)], {"user": Usage(200, 2, 200)}, resolve({}))
    assert not field.restarts


@pytest.mark.parametrize("restarts", [True, False])
def test_a_setting_overrides_each_decision(store, restarts):
    settings = {"train.restart_tables": restarts, "train.table_l2": 0, "train.table_learning_rate": "0.5"}
    for table in tables(store, settings | {"model.embedding.buckets": 10**7}).values():
        assert (table["restarts"], table["l2"], table["learning_rate"], table["buckets"]) == (restarts, 0, 0.5, 10**7)


@pytest.mark.parametrize("budget", [1, 64, 256])
@pytest.mark.parametrize("combiner", ["sum", "concat", "weighted"])
def test_tables_stay_within_the_budget(budget, combiner):
    fields = [Field("ad", "id", 10**8), Field("user", "id", 10**6), Field("store", "id", 1000), Field("plan", "id", 3)]
    usage = {"ad": Usage(2, 1, 2), "user": Usage(100, 50, 200), "store": Usage(10**5, 10**4, 10**5)}
    config = resolve({"model.embedding.megabytes": budget, "model.embedding.combiner": combiner})
    ad, user, store, plan = sized = choose_tables(fields, usage, config)
    assert budget / 2 < sum(map(count_megabytes, sized)) <= budget
    assert (ad.columns, user.columns, store.columns) == (4, 32, 32)
    assert plan == fields[-1]


def test_a_tally_in_chunks_equals_one_of_the_whole():
    ids = np.random.default_rng(0).integers(500, size=5000).astype(np.uint64)
    found, (values, counts) = count_ids(np.array_split(ids, 37)), np.unique(ids[ids > 0], return_counts=True)
    assert (found.ids.tolist(), found.counts.tolist()) == (values.tolist(), counts.tolist())

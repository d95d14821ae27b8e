import json

import numpy as np
import pytest

from hetero_mmoe.config import resolve
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.errors import InputError
from tests.logs import fingerprints, prepared, shown


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Three items are common, and the rest are seen once."""
    log = shown(1000, item=[f"common{i % 3}" if i % 2 else f"rare{i}" for i in range(1000)], price=list(range(1000)))
    history = {"delay": "0s", "features": ["item"]}
    return prepared(
        tmp_path_factory.mktemp("log"), {"shown": log}, features={"item": "id", "price": "number"}, history=history
    )


@pytest.mark.parametrize(("buckets", "rows"), [(4, 4), (4096, 404)])
def test_a_vocabulary_gives_the_commonest_training_ids_a_row_each_and_keeps_the_others_apart(store, buckets, rows):
    config = resolve({"model.embedding.vocabulary": True, "model.embedding.buckets": buckets})
    cells = Batcher(store, fit(store, config), config).gather_batch(np.arange(1000)).impressions.fields["item"]
    assert np.unique(cells[:, 0]).tolist() == list(range(rows))
    assert cells[1::2, 0].all() and not cells[800::2, 0].any()
    assert len(np.unique(cells, axis=0)) == 503


def test_what_was_fitted_survives_json(store):
    fitted = fit(store, resolve({"model.embedding.vocabulary": True, "model.aggregates": True}))
    assert fitted.fields[-1].common == tuple(sorted(fingerprints("click", "no outcome")))
    assert Fitted.from_json(json.loads(json.dumps(fitted.to_json()))) == fitted


def test_a_feature_can_be_excluded_by_its_name(store):
    assert [field.name for field in fit(store, resolve({"data.exclude": "item"})).fields][:2] == ["price", "@hour"]
    with pytest.raises(InputError, match="Did you mean 'price'"):
        fit(store, resolve({"data.exclude": "prize"}))

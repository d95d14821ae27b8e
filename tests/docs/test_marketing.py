import numpy as np
import pandas as pd

from hetero_mmoe.campaign import pipeline
from tests.docs.pages import blocks, executed


def test_selection():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 30))).add_prefix("x")
    y = frame.x3 + frame.x7 > 0
    names = executed(blocks("selection", "python")[0], frame=frame.assign(churned=y), X=frame, y=y)
    assert set(names["selector"].selected_[:2]) == {"x3", "x7"}


def test_the_pipeline(here):
    (here / "shared.yaml").write_text("seed: 1")
    (here / "p.yaml").write_text(blocks("campaign", "yaml")[-1])
    assert [campaign.name for campaign in pipeline.load(here / "p.yaml")] == ["churn", "up_sell"]

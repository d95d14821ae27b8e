import re

import pytest

from hetero_mmoe.cli import settings
from hetero_mmoe.cli.main import COMMANDS, _parse
from hetero_mmoe.config import resolve
from tests.docs.pages import PAGES, blocks, commands, run_small, write_files_of
from tests.logs import read_csv


@pytest.mark.parametrize("page", sorted(PAGES))
def test_commands_have_real_flags_and_keys_and_links_have_targets(page, here):
    (here / "mine.py").write_text(blocks("extending", "python")[0])
    for arguments in commands(page):
        values, _ = _parse(COMMANDS[arguments[0]], arguments)
        resolve(settings.overrides(values))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), f"{page} links to {file}, which is missing."
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{page} links to {file}#{anchor}, which is no heading."


@pytest.mark.slow
def test_the_readmes_four_ways_to_start(here, monkeypatch):
    monkeypatch.setattr("hetero_mmoe.campaign.simulated._ROWS", 1500)
    write_files_of("README")
    for arguments in commands("README"):
        run_small([*arguments, *["--seeds=1", "--config.train.steps=10"] * (arguments[0] == "ablate")])
    assert len(read_csv(here / "scores.csv")["p_click"]) == len(read_csv(here / "example/impressions.csv")["clicked"])
    made = "runs/first/report.html", "top.csv", "runs/churn/churn/scores.csv", "runs/idea/tables.tex"
    assert all((here / name).exists() for name in made)

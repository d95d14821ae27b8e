"""Whom does an e-mail sway? A list by uplift against one by response, on Hillstrom's experiment.

    python experiments/whom_to_contact.py runs/whom_to_contact --hillstrom=hillstrom.csv

People are ranked by a campaign that has not seen them, in repeated cross-validation. A list's worth is the extra visits
for each 100 people on its top 30%. It is estimated by inverse propensity, and its interval is over the people.
The response model learns from those who got the e-mail. The other lists are by uplift, from all columns or from the two
that a method of selection picks. Run again, it resumes.
"""

import argparse
import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy.stats import norm
from sklearn.model_selection import RepeatedKFold

from hetero_mmoe.cli.main import main as command
from hetero_mmoe.selection import select
from hetero_mmoe.storage import files
from hetero_mmoe.text_tables import TextTable, to_markdown

MAILS = {"Women's": "Womens E-Mail", "Men's": "Mens E-Mail"}
CONTROL = "No E-Mail"
RESPONSE = "response"
SELECTIONS = {
    "uplift, 2 columns by their effect": {"treatment": "segment", "control": CONTROL},
    "uplift, 2 columns by FCQ": {"method": "FCQ"},
    "uplift, 2 columns by MID": {"method": "MID"},
}
LISTS = (RESPONSE, "uplift", *SELECTIONS)
_PICKS = 2
_CONTACTED_SHARE = 0.3
_FOLDS = 3
_REPEATS = 3


def rank_people(name: str, past: pd.DataFrame, new: pd.DataFrame, seed: int) -> list[int]:
    """Returns the ids of the new people, in the order of one of the `LISTS`."""
    keys = {"table": "past.parquet", "people": "new.parquet", "id": "id", "seed": seed}
    keys["targets"] = {"visit": {"label": "visit"}}
    if name == RESPONSE:
        past = past[past.segment != CONTROL].drop(columns="segment")
    else:
        keys |= {"treatment": "segment", "control": CONTROL}
    if name in SELECTIONS:
        settings = SELECTIONS[name]
        candidates = past.drop(columns=["id"] if "treatment" in settings else ["id", "segment"])
        picks = select(candidates, "visit", _PICKS, **settings).features
        past = past[["id", "segment", "visit", *picks]]

    with files.scratch() as folder, contextlib.redirect_stdout(io.StringIO()):
        past.to_parquet(folder / "past.parquet", index=False)
        new.drop(columns=["segment", "visit"]).to_parquet(folder / "new.parquet", index=False)
        (folder / "pipeline.yaml").write_text(yaml.safe_dump(keys))
        command(["campaign", f"--pipeline={folder}/pipeline.yaml", f"--workdir={folder}/work"])
        return pd.read_csv(folder / "work/visit/scores.csv")["id"].tolist()


def measure_contact_rates(name: str, people: pd.DataFrame, folder: Path) -> np.ndarray:
    """Returns the share of the repeats in which each person is on the top of the list."""
    folder.mkdir(parents=True, exist_ok=True)
    contacts = np.zeros(len(people))
    folds = RepeatedKFold(n_splits=_FOLDS, n_repeats=_REPEATS, random_state=0)
    for fold, (past, new) in enumerate(folds.split(people)):
        path = folder / f"{fold}.json"
        if not path.exists():
            files.write_json(path, {"ranking": rank_people(name, people.iloc[past], people.iloc[new], fold)})
        ranking = json.loads(path.read_text())["ranking"]
        contacts[ranking[: round(_CONTACTED_SHARE * len(ranking))]] += 1
    return contacts / _REPEATS


def estimate_effects(people: pd.DataFrame) -> np.ndarray:
    """Returns a noisy estimate of each person's effect, whose mean over any set of people is that on the set."""
    is_mailed = (people.segment != CONTROL).to_numpy()
    propensity = is_mailed.mean()
    centred_visits = people.visit.to_numpy() - people.visit.mean()
    return centred_visits * np.where(is_mailed, 1 / propensity, -1 / (1 - propensity))


def describe_mean(terms: np.ndarray) -> str:
    mean = terms.mean()
    margin = norm.ppf(0.975) * terms.std(ddof=1) / len(terms) ** 0.5
    return f"{mean:+.1f} [{mean - margin:+.1f}, {mean + margin:+.1f}]".replace("-", "\N{MINUS SIGN}")


def main(folder: Path, hillstrom: Path) -> None:
    table = pd.read_csv(hillstrom).drop(columns=["conversion", "spend"])
    rows = []
    for mail, segment in MAILS.items():
        people = table[table.segment.isin([CONTROL, segment])].reset_index(drop=True)
        people["id"] = people.index
        effects = 100 * estimate_effects(people)
        worth = {"at random": effects}
        for number, name in enumerate(LISTS):
            contact_rates = measure_contact_rates(name, people, folder / segment / str(number))
            worth[name] = effects * contact_rates / _CONTACTED_SHARE
        for name, terms in worth.items():
            difference = "" if name == RESPONSE else describe_mean(terms - worth[RESPONSE])
            rows.append([mail, name, describe_mean(terms), difference])
    text = to_markdown(TextTable(["E-mail", "List", "Extra visits for 100 contacts", "Against response"], rows))
    files.write_text(folder / "table.md", text)
    print(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hillstrom", type=Path, required=True, help="the experiment's CSV file")
    main(**vars(parser.parse_args()))

"""What text brings for items that training never met: MovieLens latest-small, with three tenths of the films held out.

    MOVIELENS=FOLDER python run.py ablate --config=experiments/text.py --workdir=runs/text

Validation and test rows are all the ratings of their own films. No rating is history, so training meets none of them.
After a colon may come another sentence encoder.
"""

import functools
import os
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
from ml_collections import ConfigDict

from hetero_mmoe.cli.main import main
from hetero_mmoe.studies import default_experiment

TEXT = "title_genres_vector"


def films_held_out(model: str, folder: Path) -> dict:
    movies, ratings = (next(Path(os.environ["MOVIELENS"]).glob(f"{name}.csv*")) for name in ("movies", "ratings"))
    flags = [f"--input={movies}", "--column=title", "--column=genres", f"--output={folder}/movies.parquet"]
    main(["embed", *flags, *[f"--model={model}"] * bool(model)])
    rows = pyarrow.csv.read_csv(ratings)
    films, film = np.unique(rows["movieId"], return_inverse=True)
    split = np.random.default_rng(0).choice(["train", "valid", "test"], len(films), p=[0.7, 0.1, 0.2])[film]
    for name in np.unique(split):
        pq.write_table(rows.filter(split == name), folder / f"{name}.parquet")
    return {
        "impressions": "train.parquet",
        "user": "userId",
        "tables": [{"path": "movies.parquet", "key": "movieId"}],
        "features": {"userId": "id", "movieId": "id", "genres": "ids", TEXT: "vector"},
        "tasks": {"liked": {"label": "rating", "at_least": 4}},
        "split": {"valid": "valid.parquet", "test": "test.parquet"},
    }


def get_config(model: str = "") -> ConfigDict:
    experiment = default_experiment()
    experiment.title, experiment.data = "Films that training never met", functools.partial(films_held_out, model)
    experiment.variants = {
        "ids": {"data.exclude": ["genres", TEXT]},
        "ids and text": {"data.exclude": "genres"},
        "ids and genres": {"data.exclude": TEXT},
        "ids, genres and text": {},
    }
    experiment.against = {"ids, genres and text": "ids and genres"}
    experiment.primary = [("ids and text", "ids", "liked"), ("ids, genres and text", "ids and genres", "liked")]
    return experiment

"""A trained model, as Python programs use it."""

import dataclasses
import functools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from flax.traverse_util import unflatten_dict
from jaxtyping import Float32

from hetero_mmoe import datasets, plugins
from hetero_mmoe.api.embeddings import embed_ids
from hetero_mmoe.api.evaluation import evaluate_workdir
from hetero_mmoe.api.explanation import Explanation, IdNames, explain_log
from hetero_mmoe.batch import Batch, Targets
from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.batching.plain import iterate_split
from hetero_mmoe.data.prepare.newer_tables import check_table_files
from hetero_mmoe.data.prepare.scoring_log import NameListener, open_scoring_log
from hetero_mmoe.data.store import SPLITS, Log
from hetero_mmoe.errors import InputError, check_choice, suggest
from hetero_mmoe.next_item.model import build_model as build_recommender
from hetero_mmoe.scoring.parallel_forward import Programs
from hetero_mmoe.scoring.scorer import build_ranker
from hetero_mmoe.serving.predict import score_log
from hetero_mmoe.serving.recommender.recommend import SCHEMA, open_recommendations
from hetero_mmoe.serving.recommender.similar import SCHEMA as SIMILAR_SCHEMA
from hetero_mmoe.serving.recommender.similar import find_similar
from hetero_mmoe.serving.results import build_schema
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.saved_model import find_best_step, load_best_model
from hetero_mmoe.storage.workdir import Workdir, identify_run
from hetero_mmoe.tables.frames import Location, are_rows, locate, locate_all, tabulate_ids
from hetero_mmoe.tables.notation import SETTINGS, Notation

LOGGER = logging.getLogger("hetero_mmoe")  # gets what a command would print about doubtful input

Table = Any
"""A pandas or Polars DataFrame, an Arrow table, a dict of columns, a list of dicts, or a path."""


class Model:
    """A ranker or a recommender. `hetero_mmoe.fit` and `hetero_mmoe.load` return one.

    It stays the model that was loaded. Its parameters and metrics are in memory, but the rest is read from its folder,
    so a method refuses if what it needs there has been replaced.
    """

    def __init__(self, workdir: Workdir) -> None:
        self._workdir = workdir
        self._description = workdir.store.description
        self._run = identify_run(workdir.path)
        self._step = find_best_step(workdir.path)
        self._params = load_best_model(workdir.path)
        self._metrics_json = self._read_metrics_json()
        self._programs: Programs = {}  # compiled for scoring, and kept from call to call

    def __repr__(self) -> str:
        kind = "recommender" if self._description.next_item else "ranker"
        return f"<hetero_mmoe.Model: a {kind} of {', '.join(task.name for task in self._description.tasks)}>"

    @property
    def config(self) -> Config:
        """The run's settings, with the values that were chosen to suit the data."""
        return self._workdir.config

    @property
    def workdir(self) -> Path:
        """The folder of its files. If `fit` was given none, this one is removed together with the model."""
        return self._workdir.path

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json, such as `metrics["test"]["click"]["auc"]`."""
        if self._metrics_json is None:  # the run may have finished since
            self._check_same_step()
            self._metrics_json = self._read_metrics_json()
        if self._metrics_json is None:
            raise InputError(f"The run in {self.workdir} has not finished. Resume it, or call `evaluate`.")
        return json.loads(self._metrics_json)

    def predict(
        self, candidates: Table, events: Table = None, tables: Mapping[str, Table] | None = None, **notation: Any
    ) -> pa.Table:
        """Returns a column of scores for each task, in the order of the rows, as the command `predict` writes them.

        Args:
            candidates: Rows like the impressions. They need no labels.
            events: A table of events or a log of labelled impressions, or a list of those. Histories then come from
                these alone, so `[]` means no history. By default they come from the model's own data.
            tables: Newer copies of side tables, each under its key column or the name of its file.
            **notation: How the tables are written: `decimal`, `dates`, `encoding`, `separator`, `missing`, `exact_ids`.
        """
        self._check_is_ranker("predict")
        self._check_same_run()
        with self._open_log(candidates, events, tables, notation) as log:
            batches = score_log(self._workdir, self._params, log, self._programs)
            return pa.Table.from_batches(batches, build_schema(self._workdir.tasks))

    def explain(
        self, candidates: Table, events: Table = None, tables: Mapping[str, Table] | None = None, **notation: Any
    ) -> Explanation:
        """Returns the rows' scores with their gates, the events attended to, and the effect of each field.

        The arguments are those of `predict`. Each row is scored 16 times for each field, so pass the rows of interest.
        """
        self._check_is_ranker("explain")
        self._check_same_run()
        names = IdNames(self._workdir.store)
        with self._open_log(candidates, events, tables, notation, names.added.add) as log:
            return explain_log(self._workdir, self._params, log, names, self._programs)

    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        events: Table = None,
        tables: Mapping[str, Table] | None = None,
        *,
        among: Any = None,
        exclude: Any = None,
        **notation: Any,
    ) -> pa.Table:
        """Returns each user's `k` best items, as the command `recommend` writes them. It needs a `next_item` task.

        `users` are one id or several, or a frame or `Path` of a table with the user column. By default they are all
        that have events. `among` and `exclude` name the items that are allowed or not, in the same ways. A table of
        items that has the user column too gives each user their own. The other arguments are those of `predict`.
        """
        self._check_recommends()
        with open_recommendations(
            self._workdir,
            k,
            _locate_ids(users, self._description.user, "users"),
            locate_all(events, "events"),
            check_table_files(tables),
            _make_notation(notation),
            LOGGER.warning,
            _locate_ids(among, self._description.item, "among"),
            _locate_ids(exclude, self._description.item, "exclude"),
        ) as recommendations:
            return pa.Table.from_batches(recommendations.batches, SCHEMA)

    def similar(
        self,
        items: Any = None,
        k: int = 10,
        tables: Mapping[str, Table] | None = None,
        *,
        among: Any = None,
        exclude: Any = None,
        **notation: Any,
    ) -> pa.Table:
        """Returns the `k` items most like each of `items`, by default of all, as `recommend --similar` writes them.

        The arguments are given as those of `recommend` are.
        """
        self._check_recommends()
        column = self._description.item
        neighbours = find_similar(
            self.workdir,
            k,
            _locate_ids(items, column, "items"),
            _locate_ids(among, column, "among"),
            _locate_ids(exclude, column, "exclude"),
            tables,
            _make_notation(notation),
            LOGGER.warning,
        )
        return pa.Table.from_batches(neighbours.batches, SIMILAR_SCHEMA)

    def embeddings(self, field: str, ids: Any) -> Float32[np.ndarray, "ids width"]:
        """Returns the vector that the model has learned for each of some ids of a field of kind `id` or `ids`."""
        self._check_same_run()
        return embed_ids(self._workdir, self.module, self._params, field, ids, LOGGER.warning)

    def evaluate(self, data: datasets.Data | None = None, all_rows: bool = False) -> dict[str, Any]:
        """Writes evaluation.json and report.html into the workdir, as the command does, and returns the former.

        `data` is other data with the same fields and tasks. With `all_rows`, every row of it is a test row.
        """
        if all_rows and data is None:
            raise InputError("`all_rows` needs `data`. Leave both out to use the data that the model was trained on.")
        self._check_same_step()
        results, _ = evaluate_workdir(self._workdir, data, None, all_rows, LOGGER.warning)
        self._check_same_step()  # another process may be training there
        for warning in results["warnings"]:
            LOGGER.warning(warning)
        return results

    def save(self, workdir: str | os.PathLike[str]) -> None:
        """Copies the model into a new folder, which `load` and every command take as a workdir."""
        target = files.expand_path(workdir)
        outputs.check_folder(target)
        if target.resolve().is_relative_to(self.workdir.resolve()):
            raise InputError(f"{target} is inside the model's own folder. Name one beside it.")
        self._check_same_run()  # before the lock, which would make the folder anew
        with files.locked(self.workdir, wait=False), files.atomic(target) as partial:
            self._check_same_step()
            shutil.copytree(self.workdir, partial, ignore=_list_temporary_files)

    @functools.cached_property
    def module(self) -> nn.Module:
        """The Flax module. For a ranker, `module.apply({"params": params}, batch).logits` are the logits."""
        if self._description.next_item:
            return build_recommender(self.config, self._workdir.fitted)
        return build_ranker(self._workdir)

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the module's parameter tree. To change or donate it leaves this model as it is."""
        return jax.tree.map(jnp.array, unflatten_dict(self._params, sep="/"))

    def batches(
        self, split: str = "train", batch_size: int | None = None, epoch: int = 0, whole_requests: bool = False
    ) -> Iterator[tuple[Batch, Targets]]:
        """Yields every row of a split once, as pairs of the module's input and the labels.

        Args:
            split: "train", whose rows are shuffled; or "valid" or "test", whose rows come in order of time.
            batch_size: The most rows in a batch. By default `train.batch_size`.
            epoch: Each gives another order of the training rows, which follows from the config's seed.
            whole_requests: For a listwise loss: keeps the rows that were ranked together in one batch, and names them
                in `targets.request`. Only then are batches padded, with rows of weight 0.
        """
        self._check_is_ranker("batches")
        self._check_same_run()
        check_choice("`split`", split, SPLITS)
        size = self.config.train.batch_size if batch_size is None else batch_size
        if not isinstance(size, int | np.integer) or size < 1:
            raise InputError(f"`batch_size` cannot be {size!r}. It takes a whole number from 1.")
        rng = np.random.default_rng([self.config.seed, epoch]) if split == "train" else None
        return iterate_split(self._batcher, self._workdir.store, split, size, rng, whole_requests)

    @functools.cached_property
    def _batcher(self) -> Batcher:
        """It is kept, since the next-item scores and the counts of a whole log take a while."""
        log = plugins.add_columns(self._workdir, self._workdir.store)
        return Batcher(log, self._workdir.fitted, self.config)

    def _open_log(
        self,
        candidates: Table,
        events: Table,
        tables: Mapping[str, Table] | None,
        notation: dict[str, Any],
        on_names: NameListener | None = None,
    ) -> AbstractContextManager[Log]:
        return open_scoring_log(
            self._workdir.store,
            self._workdir.fitted,
            locate(candidates, "candidates"),
            locate_all(events, "events"),
            check_table_files(tables),
            _make_notation(notation),
            LOGGER.warning,
            on_names,
        )

    def _read_metrics_json(self) -> str | None:
        path = self.workdir / "metrics.json"
        return path.read_text(encoding="utf-8") if path.exists() else None

    def _check_same_run(self) -> None:
        """Guards what never changes within a run: its data, and a ranker's next-item model."""
        if identify_run(self.workdir) != self._run:
            raise InputError(
                f"This model's files in {self.workdir} have been removed, or replaced by another run's. Call `load` "
                "for the model that is there now. To keep several models, give each a workdir of its own."
            )

    def _check_same_step(self) -> None:
        """Guards the best model's files too, such as a recommender's counts. Further training replaces those."""
        self._check_same_run()
        best_step = find_best_step(self.workdir)
        if best_step != self._step:
            raise InputError(
                f"This is the model of step {self._step:,}, and the run in {self.workdir} has trained on to a better "
                f"one, of step {best_step:,}. Call `load` for that."
            )

    def _check_recommends(self) -> None:
        if not self._description.recommends:
            raise InputError("The model has no `next_item` task, so it cannot recommend. Call `predict(frame)`.")
        self._check_same_step()

    def _check_is_ranker(self, method: str) -> None:
        if self._description.next_item:
            raise InputError(
                f"`{method}` is for a ranker. This model has a `next_item` task alone, and scores no candidates. "
                "Call `recommend(users)` for users' best items, or `embeddings(field, ids)` for vectors."
            )


def _locate_ids(ids: Any, column: str | None, argument: str) -> Location | None:
    """Text is one id here, and no path."""
    if ids is None:
        return None
    if are_rows(ids) or isinstance(ids, os.PathLike):
        return locate(ids, argument)
    return tabulate_ids(ids, str(column), argument)


def _make_notation(settings: dict[str, Any]) -> Notation:
    """`settings` are all the keywords that a method did not know, so a misspelled argument is among them."""
    known = [field.name for field in dataclasses.fields(Notation)]
    for name in settings:
        if name not in known:
            arguments = ["events", "tables", "among", "exclude", *SETTINGS, "exact_ids"]
            raise InputError(f"There is no argument `{name}`. {suggest(name, arguments)}")
    return Notation(**settings)


def _list_temporary_files(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if files.is_lock(Path(name)) or files.is_leftover(Path(name))]

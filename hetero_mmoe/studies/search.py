"""Optuna's part in tuning: which settings to try next, and whether a trial is worth finishing.

Its study is built anew from the trials' files whenever it is asked, so an interrupted search goes on as it would have.
"""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from hetero_mmoe.errors import InputError
from hetero_mmoe.studies.experiment import Variant, with_settings
from hetero_mmoe.studies.search_space import Space
from hetero_mmoe.studies.trials import Trial

_RANDOM_TRIALS, _TRIALS_BEFORE_STOPPING, _PERCENT_BEFORE_STOPPING = 5, 2, 25
_DRAWS = 100


def proposed(variant: Variant, earlier: Sequence[Trial]) -> dict[str, Any] | None:
    """Returns settings that go together and have not been tried, or None if it finds no more."""
    if not earlier:
        return {}
    space, tried = _distributions(variant.search), [(x.variant.config, x.variant.options) for x in earlier]
    study = _study(variant.search, earlier)
    for draw in range(_DRAWS):
        seed = (variant.seeds[0] * 10**6 + len(earlier) * _DRAWS + draw) % 2**32
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=False)
        if draw:  # TPE would keep to what it has just proposed
            study.sampler = optuna.samplers.RandomSampler(seed)
        settings = {key: _setting(variant.search[key], x) for key, x in study.ask(space).params.items()}
        try:
            candidate = with_settings(variant, settings)
        except InputError:  # such as heads that do not divide the width
            continue
        if (candidate.config, candidate.options) not in tried:
            return settings
    return None


def is_poor(trial: Trial) -> bool:
    """Returns whether the trial is behind the median of the complete ones at the same point of their runs."""
    asked = _study({}, trial.earlier).ask()
    for percent, loss in sorted(trial.losses.items()):
        asked.report(loss, percent)
    return asked.should_prune()


def _study(space: Space, trials: Sequence[Trial]) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_STOPPING, _PERCENT_BEFORE_STOPPING))
    for trial in (trial for trial in trials if trial.status == "finished"):
        own = {key: values for key, values in space.items() if key in trial.settings}
        is_complete = trial.outcome == "complete"
        study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
                value=trial.loss,
                params={key: _parameter(values, trial.settings[key]) for key, values in own.items()},
                distributions=_distributions(own),
                intermediate_values=trial.losses,
            )
        )
    return study


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    """A list is searched by position, since Optuna's choices cannot be lists themselves."""
    return {
        key: CategoricalDistribution(range(len(values)))
        if isinstance(values, list)
        else (IntDistribution if isinstance(values["low"], int) else FloatDistribution)(**values)
        for key, values in space.items()
    }


def _parameter(values: Any, setting: Any) -> Any:
    return values.index(setting) if isinstance(values, list) else setting


def _setting(values: Any, parameter: Any) -> Any:
    """A real number keeps three digits, so that people can copy it."""
    if isinstance(values, list):
        return values[parameter]
    return (
        parameter if isinstance(parameter, int) else min(max(float(f"{parameter:.3g}"), values["low"]), values["high"])
    )

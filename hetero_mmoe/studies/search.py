"""Optuna's part in tuning: which settings to try next, and whether a trial is worth finishing.

Its study is built anew from the trials' files whenever it is asked, so an interrupted search goes on as it would have.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from scipy.stats import qmc

from hetero_mmoe.config import as_dict, flatten
from hetero_mmoe.errors import InputError
from hetero_mmoe.studies.experiment import Variant, with_settings
from hetero_mmoe.studies.search_space import Space
from hetero_mmoe.studies.trials import Trial

_SPREAD_TRIALS, _TRIALS_BEFORE_STOPPING, _PERCENT_BEFORE_STOPPING = 4, 2, 25
_DRAWS = 100


def proposed(variant: Variant, earlier: Sequence[Trial]) -> dict[str, Any] | None:
    """Returns settings that go together and have not been tried, or None if it finds no more."""
    if not earlier:
        return {}
    tried = [_searched(trial.variant, trial.config_in_force) for trial in earlier]
    for parameters in _candidates(variant, earlier):
        settings = {key: _setting(variant.search[key], x) for key, x in parameters.items()}
        try:
            candidate = with_settings(variant, settings)
        except InputError:  # such as heads that do not divide the width
            continue
        if _searched(candidate, as_dict(candidate.config)) not in tried:
            return settings
    return None


def _searched(variant: Variant, config: dict[str, Any]) -> str:
    """Returns the values of the searched keys, in a form that can be compared."""
    values = flatten(config) | flatten({variant.learner: variant.options})
    return json.dumps([values.get(key) for key in variant.search])


def _candidates(variant: Variant, earlier: Sequence[Trial]) -> Iterator[dict[str, Any]]:
    """Yields the best guess, and then random draws in case that cannot be used.

    The first guesses are Sobol points, one in each quarter of every range: a few random ones can all fall together.
    """
    space, study = _distributions(variant.search), _study(variant.search, earlier)
    seed = (variant.seeds[0] * 10**4 + len(earlier)) % 2**32
    if len(earlier) <= _SPREAD_TRIALS:
        point = qmc.Sobol(len(space), seed=variant.seeds[0]).random(_SPREAD_TRIALS)[len(earlier) - 1]
        yield {key: _at(share, variant.search[key]) for key, share in zip(space, point.tolist(), strict=True)}
    else:
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=seed, multivariate=False)
        yield study.ask(space).params
    study.sampler = optuna.samplers.RandomSampler(seed)
    yield from (study.ask(space).params for _ in range(_DRAWS))


def _at(share: float, values: Any) -> float:
    """Returns the parameter that lies so far along a key's list or range."""
    if isinstance(values, list):
        return int(share * len(values))
    low, high = values["low"], values["high"]
    found = low * (high / low) ** share if values["log"] else low + (high - low) * share
    return round(found) if isinstance(low, int) else found


def is_poor(trial: Trial) -> bool:
    """Returns whether the trial is behind the median of the complete ones at the same point of their runs."""
    percent, loss = max(trial.losses.items())
    study = _study({}, [])
    for other in (other for other in trial.earlier if other.outcome == "complete"):
        # It may have validated at other steps, or have ended sooner.
        if so_far := [own for at, own in other.losses.items() if at <= percent]:
            study.add_trial(optuna.trial.create_trial(value=other.loss, intermediate_values={percent: min(so_far)}))
    (asked := study.ask()).report(loss, percent)
    return asked.should_prune()


def _study(space: Space, trials: Sequence[Trial]) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_STOPPING, _PERCENT_BEFORE_STOPPING))
    for trial in (trial for trial in trials if trial.outcome in ("complete", "stopped early")):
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

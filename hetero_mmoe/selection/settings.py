"""How to select, checked before any row is read. docs/reference/commands.md has the settings, as flags."""

import numbers
from dataclasses import dataclass
from typing import Any, Literal, get_args

from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.tables.notation import SETTINGS, Notation

METHODS = {
    "MID": ("mi", "mi", "difference"),
    "MIQ": ("mi", "mi", "quotient"),
    "FCD": ("f", "pearson", "difference"),
    "FCQ": ("f", "pearson", "quotient"),
    "FRQ": ("f", "rdc", "quotient"),
    "RFCQ": ("forest", "pearson", "quotient"),
    "RFRQ": ("forest", "rdc", "quotient"),
    "RF": ("forest", "none", "difference"),
}
Model = Literal["naive_bayes", "logistic_regression", "random_forest", "gradient_boosting"]
MODELS: tuple[str, ...] = get_args(Model)
PARTS = {
    "relevance": ("f", "t", "mi", "mi_knn", "forest", *MODELS),
    "redundancy": ("pearson", "mi", "rdc", "hsic", "none"),
    "combine": ("quotient", "difference"),
}
TASKS = ("auto", "classification", "regression")
_RANGES = {"k": (1, 2**31), "bins": (2, 64), "sample": (2, 2**62), "max_rows": (10, 2**31), "seed": (0, 2**32 - 1)}


def as_list(value: Any) -> list[Any]:
    """A setting that takes several columns also takes one, or None."""
    if value is None:
        return []
    return [value] if isinstance(value, str | numbers.Number) else list(value)


@dataclass(frozen=True)
class SelectionSettings:
    k: int = 10
    method: str = "FCQ"
    relevance: Any = None  # these three replace the method's
    redundancy: Any = None
    combine: Any = None
    categorical: Any = ()
    keep: Any = ()
    exclude: Any = ()
    task: str = "auto"
    bins: int = 10
    floor: float = 0.001
    sample: int | None = None
    balance: bool = False
    max_rows: int = 20_000
    seed: int = 0
    decimal: str | None = None
    dates: str | None = None
    encoding: str | None = None
    separator: str | None = None
    missing: Any = None
    columns: Any = None  # those of a file with no header
    numeric: Any = ()
    treatment: Any = None  # a column's name, or its values
    control: Any = None

    def __post_init__(self) -> None:
        check_choice("`method`", str(self.method).upper(), METHODS)
        check_choice("`task`", self.task, TASKS)
        for name, options in PARTS.items():
            value = getattr(self, name)
            if not (value is None or callable(value) or (name == "relevance" and hasattr(value, "fit"))):
                check_choice(f"`{name}`", value, options)
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if not (is_whole and low <= value <= high) and (name, value) != ("sample", None):
                raise InputError(f"`{name}` cannot be {value!r}. It takes a whole number from {low} to {high:,}.")
        if not (isinstance(self.floor, int | float) and 0 <= self.floor <= 1):
            raise InputError(f"`floor` cannot be {self.floor!r}. It takes a number from 0 to 1.")
        if self.balance and self.sample is None:
            raise InputError("`balance` needs `sample`: the number of rows to keep.")
        self._check_experiment()
        _ = self.notation  # which checks itself

    def _check_experiment(self) -> None:
        if self.treatment is None:
            if self.control is not None:
                raise InputError("`control` needs `treatment`: the column that says which group each person was in.")
            return
        if self.balance:
            raise InputError("`balance` cannot go with `treatment`: evening out the classes would distort the effects.")
        if self.parts[0] not in ("f", "t"):
            raise InputError(
                f"The relevance {self.parts[0]!r} measures how a column predicts the target, so it cannot go with "
                "`treatment`. Use a method whose name starts with F. Any `redundancy` goes with those."
            )

    @property
    def has_effect_redundancy(self) -> bool:
        """Whether redundancy is what the earlier picks explain of the effect. That is an experiment's default."""
        return self.treatment is not None and self.redundancy is None and self.parts == METHODS["FCQ"]

    @property
    def notation(self) -> Notation:
        numeric = tuple(map(str, as_list(self.numeric)))
        return Notation(**{name: getattr(self, name) for name in SETTINGS}, numeric=numeric or None)

    @property
    def parts(self) -> tuple[Any, ...]:
        """The relevance, the redundancy, and how they are combined."""
        own = self.relevance, self.redundancy, self.combine
        return tuple(
            usual if part is None else part for part, usual in zip(own, METHODS[self.method.upper()], strict=True)
        )

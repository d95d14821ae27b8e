"""Row-wise Adagrad with an L2 pull, for tables of which a step reads only a few rows.

In effect, every step does this to every row w, with gradient g and the schedule's rate r:

    squares += mean(g^2);   eta = r * learning_rate / sqrt(squares);   w = (w - eta g) exp(-2 l2 eta)

Where g is zero only the decay is left, and decays multiply. So a row is left alone until it is next
read, and then makes up all the decay that it owes. Time is counted in integer ticks, r * TICKS for
each step, which keeps that exact however long the run.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

TICKS = 1024


class TableState(NamedTuple):
    weights: Float[Array, "R C"]
    squares: Float[Array, " R"]
    stamps: UInt32[Array, " R"]  # the tick up to which each row has decayed


@dataclass(frozen=True)
class RowAdagrad:
    learning_rate: float
    l2: float
    initial_squares: float  # gradients well under its root hardly move a new row

    def new(self, weights: Float[Array, "R C"], now: UInt32[Array, ""]) -> TableState:
        squares = jnp.full(len(weights), self.initial_squares, jnp.float32)
        return TableState(weights, squares, jnp.full(len(weights), now, jnp.uint32))

    def settled(self, table: TableState, now: UInt32[Array, ""]) -> TableState:
        """The rows with the decay that they owe."""
        eta = self._eta(table.squares, now - table.stamps)
        return TableState(table.weights * jnp.exp(-2 * self.l2 * eta), table.squares, jnp.full_like(table.stamps, now))

    def updated(self, settled: TableState, gradient: Float[Array, "R C"], ticks: UInt32[Array, ""]) -> TableState:
        """Returns settled rows after one step. They owe this step's decay like any other row."""
        squares = settled.squares + (gradient**2).mean(axis=1)
        return TableState(settled.weights - self._eta(squares, ticks) * gradient, squares, settled.stamps)

    def _eta(self, squares: Float[Array, " R"], ticks: UInt32[Array, "..."]) -> Float[Array, "R 1"]:
        return (ticks.astype(jnp.float32) * (self.learning_rate / TICKS) / jnp.sqrt(squares))[:, None]

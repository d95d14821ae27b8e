"""Row-wise Adagrad with an L2 penalty, for tables of which a step reads only a few rows.

In effect, every step does this to every row w, with gradient g and the schedule's rate r:

    squares += mean(g^2);   eta = r * learning_rate / sqrt(squares);   w = (w - eta g) exp(-2 l2 eta)

Where g is zero only the decay is left, and decays multiply. So the decay is lazy: a row is left alone until it is next
read, and then catches up on all that it has missed. Time is counted in integer ticks, r * TICKS for each step, which
keeps that exact however long the run.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

TICKS = 1024


class TableState(NamedTuple):
    weights: Float[Array, "R C"]
    squares: Float[Array, " R"]  # the sum of each row's mean squared gradients
    stamps: UInt32[Array, " R"]  # the tick up to which each row has decayed


@dataclass(frozen=True)
class RowAdagrad:
    learning_rate: float
    l2: float
    initial_squares: float  # gradients well under its root hardly move a new row

    def init(self, weights: Float[Array, "R C"], now: UInt32[Array, ""]) -> TableState:
        squares = jnp.full(len(weights), self.initial_squares, jnp.float32)
        stamps = jnp.full(len(weights), now, jnp.uint32)
        return TableState(weights, squares, stamps)

    def catch_up(self, table: TableState, now: UInt32[Array, ""]) -> TableState:
        """Applies the decay that each row has missed since it was last read."""
        eta = self._compute_eta(table.squares, now - table.stamps)
        weights = table.weights * jnp.exp(-2 * self.l2 * eta)
        return TableState(weights, table.squares, jnp.full_like(table.stamps, now))

    def update(self, table: TableState, gradient: Float[Array, "R C"], ticks: UInt32[Array, ""]) -> TableState:
        """Takes a step of so many ticks, with rows that have caught up. Its decay is left for their next read."""
        squares = table.squares + (gradient**2).mean(axis=1)
        weights = table.weights - self._compute_eta(squares, ticks) * gradient
        return TableState(weights, squares, table.stamps)

    def _compute_eta(self, squares: Float[Array, " R"], ticks: UInt32[Array, "..."]) -> Float[Array, "R 1"]:
        rate = ticks.astype(jnp.float32) * (self.learning_rate / TICKS)
        return (rate / jnp.sqrt(squares))[:, None]

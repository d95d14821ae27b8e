"""The schedule, and the optimizer of the dense parameters."""

import jax
import jax.numpy as jnp
import optax

from hetero_mmoe.config import TrainConfig


def schedule(config: TrainConfig, total_steps: int | jax.Array) -> optax.Schedule:
    """The share of the full learning rate at each step: a linear warm-up, then a cosine or a constant."""
    warmup = config.warmup * total_steps

    def rate(step: jax.typing.ArrayLike) -> jax.Array:
        done = jnp.clip((step - warmup) / (total_steps - warmup), 0, 1)
        after = (1 + jnp.cos(jnp.pi * done)) / 2 if config.schedule == "cosine" else 1.0
        return jnp.minimum((step + 1) / (warmup + 1), after)

    return rate


def dense_optimizer(config: TrainConfig, rate: optax.Schedule) -> optax.GradientTransformation:
    """Clipped AdamW. Biases and the scales of norms are not decayed."""
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        optax.adamw(
            lambda step: config.learning_rate * rate(step),
            weight_decay=config.weight_decay,
            mask=lambda params: {path: is_decayed(path) for path in params},
        ),
    )


def is_decayed(path: str) -> bool:
    return not path.endswith(("/bias", "/scale", "/null"))

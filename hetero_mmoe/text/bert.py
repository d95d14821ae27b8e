"""BERT's forward pass, for a sentence encoder that is published as weights alone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from safetensors.numpy import load_file

from hetero_mmoe.errors import InputError

Weights = dict[str, Array]
Network = Callable[[Int[np.ndarray, "B N"], Bool[np.ndarray, "B N"]], Float[np.ndarray, "B N D"]]
"""Takes tokens, and which of them are not padding. Returns a vector for each."""
_USUAL = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


def bert(path: Path, config: dict[str, Any]) -> Network:
    if other := [key for key, usual in _USUAL.items() if config.get(key, usual) != usual]:
        raise InputError(f"Its {other[0]} is {config[other[0]]!r}, and only a plain BERT runs without onnx/model.onnx.")
    weights = {name.removeprefix("bert."): np.asarray(x, np.float32) for name, x in load_file(path).items()}
    names = [name.removeprefix("encoder.layer.0.") for name in weights if name.startswith("encoder.layer.0.")]
    depths, heads, epsilon = range(config["num_hidden_layers"]), config["num_attention_heads"], config["layer_norm_eps"]
    layers = {name: np.stack([weights[f"encoder.layer.{depth}.{name}"] for depth in depths]) for name in names}
    embeddings = {name.removeprefix("embeddings."): x for name, x in weights.items() if name.startswith("embeddings.")}

    def linear(own: Weights, name: str, x: Float[Array, "B N I"]) -> Float[Array, "B N O"]:
        return x @ own[f"{name}.weight"].T + own[f"{name}.bias"][None, None]

    def norm(own: Weights, name: str, x: Float[Array, "B N D"]) -> Float[Array, "B N D"]:
        unit = jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=epsilon)
        return unit * own[f"{name}.weight"][None, None] + own[f"{name}.bias"][None, None]

    @jax.jit
    @jax.default_matmul_precision("highest")
    def forward(params: tuple[Weights, Weights], tokens: Array, mask: Array) -> Float[Array, "B N D"]:
        def layer(x: Float[Array, "B N D"], own: Weights) -> tuple[Float[Array, "B N D"], None]:
            query, key, value = (
                linear(own, f"attention.self.{part}", x).reshape(*tokens.shape, heads, -1)
                for part in ("query", "key", "value")
            )
            read = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None, None]).reshape(x.shape)
            x = norm(own, "attention.output.LayerNorm", x + linear(own, "attention.output.dense", read))
            hidden = jax.nn.gelu(linear(own, "intermediate.dense", x), approximate=False)
            return norm(own, "output.LayerNorm", x + linear(own, "output.dense", hidden)), None

        own, stacked = params
        positions = jnp.take(own["position_embeddings.weight"], jnp.arange(tokens.shape[1]), axis=0, mode="clip")
        x = own["word_embeddings.weight"][tokens] + (positions + own["token_type_embeddings.weight"][:1])[None]
        return jax.lax.scan(layer, norm(own, "LayerNorm", x), stacked)[0]

    params = jax.device_put((embeddings, layers))
    return lambda tokens, mask: np.asarray(forward(params, tokens, mask))

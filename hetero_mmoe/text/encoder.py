"""A sentence encoder in the layout of sentence-transformers: a tokenizer, a network, pooling, and perhaps a norm.

No code of the model's own is run, and no pickle is read.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime
from jaxtyping import Float32
from tokenizers import Tokenizer, Truncation

from hetero_mmoe import files
from hetero_mmoe.errors import InputError
from hetero_mmoe.text.bert import Network, bert

_ONNX, _WEIGHTS = "onnx/model.onnx", "model.safetensors"
_TOKENS_AT_A_TIME, _LENGTHS = 2048, np.array([8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048])
_POOLING = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


class SentenceEncoder:
    """`model` is a folder, or a name on Hugging Face. `summary` says how its vectors are made."""

    def __init__(self, model: str) -> None:
        try:
            self._load(files.expanded(model) if files.expanded(model).is_dir() else _downloaded(model))
            self.width = self._pooled([self._tokenizer.encode("").ids], _LENGTHS[0]).shape[1]
        except Exception as error:  # the hub, the tokenizer and the runtimes share no class of error
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"--model={model} is no sentence encoder that can be used here. {cause}") from None

    def __call__(self, texts: Sequence[str]) -> Float32[np.ndarray, "texts width"]:
        """Texts of similar length go together, in a few fixed shapes."""
        encoded = self._tokenizer.encode_batch([text.lower() if self._lowers else text for text in texts])
        tokens, vectors = [own.ids for own in encoded], np.zeros((len(texts), self.width), np.float32)
        lengths = _LENGTHS[np.searchsorted(_LENGTHS, list(map(len, tokens)))]
        for length in np.unique(lengths):
            rows, size = np.flatnonzero(lengths == length), _TOKENS_AT_A_TIME // length
            for part in np.split(rows, range(size, len(rows), size)):
                vectors[part] = self._pooled([tokens[row] for row in part], length)
        return vectors

    def _load(self, folder: Path) -> None:
        def settings(name: str) -> Any:
            return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

        modules = {own["type"].rpartition(".")[2]: own["path"] for own in settings("modules.json")}
        if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise InputError(f"It has a {min(others)} module.")
        if settings("config_sentence_transformers.json").get("default_prompt_name"):
            raise InputError("It has a default prompt.")
        pooling = settings(f"{modules['Pooling']}/config.json") if modules else {"pooling_mode": "mean"}
        modes = [_POOLING.get(key, x) for key, x in pooling.items() if key.startswith("pooling_mode") and x]
        if modes not in (["mean"], ["cls"]):
            raise InputError("It pools its tokens neither by their mean nor by the first.")
        self._takes_first, self._is_unit = modes == ["cls"], "Normalize" in modules or not modules

        config, own = settings("config.json"), settings("sentence_bert_config.json")
        limits = config.get("max_position_embeddings"), settings("tokenizer_config.json").get("model_max_length")
        longest = int(
            min(filter(None, [_LENGTHS[-1], own.get("max_seq_length") or min(filter(None, limits), default=0)]))
        )
        tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
        tokenizer.padding, tokenizer.truncation = None, Truncation(longest)
        self._tokenizer = tokenizer.compile()
        self._lowers, self._padding, self._longest = own.get("do_lower_case"), config.get("pad_token_id") or 0, longest
        self._network = _onnx(folder / _ONNX) if (folder / _ONNX).exists() else bert(folder / _WEIGHTS, config)
        self.summary = (
            f"It reads up to {longest:,} tokens, and gives {'the first' if self._takes_first else 'their mean'}"
            f"{' at unit length' * self._is_unit}.{' That is assumed, as it has no modules.json.' * (not modules)}"
        )

    def _pooled(self, texts: list[list[int]], length: int) -> Float32[np.ndarray, "texts width"]:
        tokens = np.full((_TOKENS_AT_A_TIME // length, min(length, self._longest)), self._padding, np.int32)
        mask = np.zeros(tokens.shape, bool)
        for row, own in enumerate(texts):
            tokens[row, : len(own)], mask[row, : len(own)] = own, True
        states, weights = self._network(tokens, mask)[: len(texts)], mask[: len(texts), :, None]
        pooled = states[:, 0] if self._takes_first else (states * weights).sum(axis=1) / weights.sum(axis=1).clip(min=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True).clip(min=1e-12) if self._is_unit else pooled


def _downloaded(name: str) -> Path:
    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", _ONNX, f"{_ONNX}_data"]))
    if not (folder / _ONNX).exists():
        huggingface_hub.hf_hub_download(name, _WEIGHTS, revision=folder.name)
    return folder


def _onnx(path: Path) -> Network:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def network(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        given = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens * 0}
        return session.run(None, {own.name: given[own.name].astype(np.int64) for own in session.get_inputs()})[0]

    return network

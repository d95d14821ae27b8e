"""A sentence encoder in the layout of sentence-transformers: a tokenizer, a network, pooling, and perhaps a norm.

No code of the model's own is run, and no pickle is read.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from jaxtyping import Bool, Float32, UInt64
from tokenizers import Tokenizer, Truncation

from hetero_mmoe.cores import usable_cores
from hetero_mmoe.errors import InputError
from hetero_mmoe.text.bert import Network, bert
from hetero_mmoe.text.legibility import Legibility
from hetero_mmoe.text.model_files import ModelFiles, find_model

_NO_VECTORS = "It gives scores, as a reranker or a classifier does, and no vectors. Leave out --model for the default."
_TOKENS_AT_A_TIME, _LENGTHS = 2048, np.array([8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048])
_POOLING = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


class SentenceEncoder:
    """`model` is a folder, or a name on Hugging Face. `summary` says how its vectors are made."""

    def __init__(self, model: str) -> None:
        model_files = find_model(model)
        try:
            self._load(model_files)
            self.identity = model_files.identity()
            self.width = self._pooled([self._tokenizer.encode("").ids], _LENGTHS[0]).shape[1]
        except Exception as error:  # the hub, the tokenizer and the runtimes share no class of error
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"--model={model} is no sentence encoder that can be used here. {cause}") from None

    def __call__(self, texts: Sequence[str]) -> Float32[np.ndarray, "texts width"]:
        """Texts of similar length go together, in a few fixed shapes."""
        encoded = self._tokenizer.encode_batch(self._cased(texts))
        tokens, vectors = [own.ids for own in encoded], np.zeros((len(texts), self.width), np.float32)
        lengths = _LENGTHS[np.searchsorted(_LENGTHS, list(map(len, tokens)))]
        for length in np.unique(lengths):
            rows, size = np.flatnonzero(lengths == length), _TOKENS_AT_A_TIME // length
            for part in np.split(rows, range(size, len(rows), size)):
                vectors[part] = self._pooled([tokens[row] for row in part], length)
        return vectors

    def is_unread(self, texts: Sequence[str]) -> Bool[np.ndarray, " texts"]:
        return self._legibility.is_unread(self._cased(texts))

    def hash_readings(self, texts: Sequence[str]) -> UInt64[np.ndarray, "texts 2"]:
        return self._legibility.hash_readings(self._cased(texts))

    def _cased(self, texts: Sequence[str]) -> list[str]:
        return [text.lower() if self._lowers else text for text in texts]

    def _load(self, model_files: ModelFiles) -> None:
        settings = model_files.settings
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in settings("modules.json")}
        architectures = settings("config.json").get("architectures") or ()
        has_a_head = any(name.endswith("ForSequenceClassification") for name in architectures)
        is_reranker = settings("config_sentence_transformers.json").get("model_type") == "CrossEncoder"
        if is_reranker or (has_a_head and "Pooling" not in modules):
            raise InputError(_NO_VECTORS)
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
        tokenizer = Tokenizer.from_file(model_files.folder / "tokenizer.json")
        tokenizer.padding, tokenizer.truncation = None, Truncation(longest)
        self._tokenizer = tokenizer.compile()
        self._legibility = Legibility(self._tokenizer, settings("tokenizer.json")["model"])
        self._lowers, self._padding, self._longest = own.get("do_lower_case"), config.get("pad_token_id") or 0, longest
        network_file = model_files.network_file()
        self._network = _onnx(network_file) if network_file.suffix == ".onnx" else bert(network_file, config)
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


def _onnx(path: Path) -> Network:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    if session.get_outputs()[0].name == "logits":
        raise InputError(_NO_VECTORS)

    def network(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        given = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens * 0}
        return session.run(None, {own.name: given[own.name].astype(np.int64) for own in session.get_inputs()})[0]

    return network

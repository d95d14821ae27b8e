"""Finds the files of the model that --model names: a folder, or NAME or NAME@REVISION on Hugging Face."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import xxhash
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files

_ONNX = "onnx/model.onnx"
_WEIGHTS = "model.safetensors"
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?")
_ABSENT_STATUSES = (401, 403, 404)  # the hub does not tell a private model from a missing one


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    hub_name: str | None = None

    def settings(self, name: str) -> Any:
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else {}

    def network_file(self) -> Path:
        """Returns the ONNX file if the model has one, or else its weights. Only now are those downloaded."""
        if self.hub_name:
            commit = self.folder.name
            wanted = ["config.json", _ONNX, f"{_ONNX}_data"]  # the hub warns if nothing matches
            huggingface_hub.snapshot_download(self.hub_name, revision=commit, allow_patterns=wanted)
            if not (self.folder / _ONNX).exists():
                huggingface_hub.hf_hub_download(self.hub_name, _WEIGHTS, revision=commit)
        return self.folder / (_ONNX if (self.folder / _ONNX).exists() else _WEIGHTS)

    def identity(self) -> dict[str, str]:
        """Returns the model's name and its commit on the hub, or else its folder and a checksum of its network."""
        if self.hub_name:
            return {"model": self.hub_name, "revision": self.folder.name}
        with self.network_file().open("rb") as file:
            checksum = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
        return {"model": str(self.folder.absolute()), "revision": checksum}


def find_model(model: str) -> ModelFiles:
    """A name with no owner, such as all-MiniLM-L6-v2, is also looked for under sentence-transformers."""
    path = files.expand_path(model)
    if path.is_dir():
        return ModelFiles(path)
    if path.exists():
        raise InputError(f"--model={model} is a file. Name the model's folder, which has its config.json.")
    no_folder = f"--model={model}: there is no such folder"
    written = _HUB_NAME.fullmatch(model)
    if not written:
        raise InputError(f"{no_folder}. Check the path.")
    name, revision = written.groups()
    names = [name] if "/" in name else [name, f"sentence-transformers/{name}"]
    for candidate in names:
        try:
            folder = huggingface_hub.snapshot_download(candidate, revision=revision, allow_patterns="*.json")
            return ModelFiles(Path(folder), candidate)
        except Exception as error:  # the hub and its HTTP client share no class of error
            failure = error
    if _is_absent(failure):
        raise InputError(
            f"{no_folder}, and Hugging Face offers no {' or '.join(names)}{' at that revision' if revision else ''}. "
            "Check the name. A private or gated model needs `hf auth login`."
        )
    raise InputError(
        f"{no_folder}, and it could not be fetched from Hugging Face ({' '.join(str(failure).split())[:200]}). "
        "Check the connection and the free space, or copy the model here and name its folder."
    )


def _is_absent(error: BaseException | None) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in _ABSENT_STATUSES
    return isinstance(error, HFValidationError) or (error is not None and _is_absent(error.__cause__))

"""What a streaming model keeps of a user, and its form as bytes. docs/serving.md has the layout."""

import struct
from dataclasses import dataclass, field

import numpy as np
import xxhash

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files

FORMAT_VERSION = 1
_MAGIC = b"HMUS"
_HEADER = struct.Struct("<4sI16sQqQ")  # magic, version, model, user, time, events
_CHECKSUM_BYTES = 8


@dataclass(frozen=True, eq=False)
class UserState:
    """Immutable, and of one size for a model. `Server` makes, updates and loads it."""

    model: bytes = field(repr=False)  # the identity of the one that made it
    user: int = field(repr=False)  # a fingerprint
    time: int  # of the latest event, in microseconds since the epoch
    events: int  # how many it has taken in. While there are none, it has no user and no time
    memory: tuple[np.ndarray, ...] = field(repr=False)  # the encoder's
    counts: tuple[np.ndarray, ...] = field(default=(), repr=False)  # the lifelong ones, if the model takes them

    def to_bytes(self) -> bytes:
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, self.model, self.user, self.time, self.events)
        arrays = (array.astype(array.dtype.newbyteorder("<")) for array in self.memory + self.counts)
        content = header + b"".join(array.tobytes() for array in arrays)
        return content + xxhash.xxh3_64_digest(content)


def from_bytes(data: bytes, blank: UserState) -> UserState:
    """Returns the state that `data` holds. `blank` is a state of the model that is to use it."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"A user state is loaded from the bytes of `to_bytes`, not from a {type(data).__name__}.")
    data, remedy = bytes(data), "Build it again from the user's events."
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise InputError(f"These bytes are not a user state. {remedy}")
    _, version, model, user, time, events = _HEADER.unpack_from(data)
    files.check_version("The user state", version, FORMAT_VERSION)
    content, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(content) != checksum:
        raise InputError(f"The user state is damaged or cut short. {remedy}")
    check_model(model, blank.model)
    starts = np.cumsum([_HEADER.size, *(array.nbytes for array in blank.memory + blank.counts)]).tolist()
    if starts.pop() != len(content):
        raise InputError(f"The user state has the wrong size for its model. {remedy}")
    arrays = tuple(
        np.frombuffer(content, like.dtype.newbyteorder("<"), like.size, start).reshape(like.shape)
        for like, start in zip(blank.memory + blank.counts, starts, strict=True)
    )
    return UserState(model, user, time, events, arrays[: len(blank.memory)], arrays[len(blank.memory) :])


def check_model(found: bytes, expected: bytes) -> None:
    if found != expected:
        raise InputError(
            f"The user state was made by another model ({found.hex()[:8]}, not {expected.hex()[:8]}). "
            "Build it again from the user's events."
        )

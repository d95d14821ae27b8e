"""All that a model needs of one user's events, and its form as bytes. docs/reference/routes.md has the layout."""

import struct
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import xxhash

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files

FORMAT_VERSION = 2  # version 1 did not compress the arrays
CODEC = "zstd"
_MAGIC = b"HMUS"
_HEADER = struct.Struct("<4sI16sQqQ")  # magic, version, model, user, time, events
_CHECKSUM_BYTES = 8
_REMEDY = "Build it again from the user's events."

StateArrays = tuple[np.ndarray, ...]
"""Arrays that only the code which made them can interpret. A model that has no use for a part leaves it empty."""
PART_NAMES = ("ranker_state", "next_item_state", "counts", "past_items")
"""The last fields of a `UserState`. Stored states have their parts in this order."""


@dataclass(frozen=True, eq=False)
class UserState:
    """A summary of one user's events. It is immutable: `Server` makes it, and returns a new one after more events.

    Every request is answered from a state, also one that brings its own events. A state that `Server.new_state`
    began keeps its shapes, so that `to_bytes` need not store them.

    Attributes:
        model: The identity of the model that made it.
        user: The fingerprint of the user's id.
        time: That of the latest event, in microseconds since the epoch.
        events: How many it has taken in. While there are none, `user` and `time` mean nothing.
        ranker_state: What the ranker's `Runtime` keeps of the events.
        next_item_state: The same for the next-item model.
        counts: The lifelong counts that the ranker reads.
        past_items: How often and how lately the user met each item, for recommending it again.
    """

    model: bytes = field(repr=False)
    user: int = field(default=0, repr=False)
    time: int = 0
    events: int = 0
    ranker_state: StateArrays = field(default=(), repr=False)
    next_item_state: StateArrays = field(default=(), repr=False)
    counts: StateArrays = field(default=(), repr=False)
    past_items: StateArrays = field(default=(), repr=False)

    @property
    def parts(self) -> list[StateArrays]:
        return [getattr(self, name) for name in PART_NAMES]

    def to_bytes(self) -> bytes:
        """Returns what `Server.load_state` reads. Its size follows the events, as empty slots compress to nothing."""
        blocks = []
        for part in self.parts:
            blocks += [array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes() for array in part]
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, self.model, self.user, self.time, self.events)
        content = header + pa.compress(b"".join(blocks), CODEC, asbytes=True)
        return content + xxhash.xxh3_64_digest(content)


def read_state(data: bytes, template: UserState) -> UserState:
    """Returns the state that `data` holds. `template` is any state of the model that is to use it."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"A user state is loaded from the bytes of `to_bytes`, not from a {type(data).__name__}.")
    data = bytes(data)
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise InputError(f"These bytes are not a user state. {_REMEDY}")
    _, version, model, user, time, events = _HEADER.unpack_from(data)
    files.check_version("The user state", version, FORMAT_VERSION)

    content = data[:-_CHECKSUM_BYTES]
    if xxhash.xxh3_64_digest(content) != data[-_CHECKSUM_BYTES:]:
        raise InputError(f"The user state is damaged or cut short. {_REMEDY}")
    check_same_model(model, template.model)
    return UserState(model, user, time, events, *_read_parts(content[_HEADER.size :], version, template))


def _read_parts(content: bytes, version: int, template: UserState) -> list[StateArrays]:
    """Returns the arrays that follow the header. They have the types and shapes of the template's."""
    array_bytes = sum(array.nbytes for part in template.parts for array in part)
    wrong_size = InputError(f"The user state has the wrong size for its model. {_REMEDY}")
    if version > 1:
        try:
            content = pa.decompress(content, array_bytes, CODEC, asbytes=True)
        except OSError:
            raise wrong_size from None
    if len(content) != array_bytes:
        raise wrong_size
    offset = 0
    parts = []
    for template_part in template.parts:
        arrays = []
        for like in template_part:
            values = np.frombuffer(content, like.dtype.newbyteorder("<"), like.size, offset)
            arrays.append(values.reshape(like.shape))
            offset += like.nbytes
        parts.append(tuple(arrays))
    return parts


def check_same_model(of_state: bytes, of_server: bytes) -> None:
    if of_state != of_server:
        raise InputError(
            f"The user state was made by another model ({of_state.hex()[:8]}, not {of_server.hex()[:8]}). {_REMEDY}"
        )

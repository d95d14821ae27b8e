"""What the database holds of one user for one model: a snapshot of the state, and for an export the logged events.

Both are groups of named arrays. As bytes they are a checksum, a line of JSON with the arrays' types and shapes, and
their content. So a state's arrays may have any size here. The checksum also covers a `stamp`, which is not stored.
"""

import json
import math
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from hetero_mmoe.data.batching.totals import NEVER
from hetero_mmoe.serving.featuriser import Featurised
from hetero_mmoe.serving.state import CODEC, PART_NAMES, UserState

_CHECKSUM_BYTES = 8
_Group = dict[str, np.ndarray]


class Snapshot(NamedTuple):
    """A user's state, and what it takes to go on from it."""

    state: UserState
    entries_read: int  # of the user's journal
    pending: Featurised | None  # the events after the state's latest, such as outcomes that are not known yet

    @property
    def latest(self) -> int:
        """The time of the state's latest event."""
        return self.state.time if self.state.events else NEVER


def pack_snapshot(snapshot: Snapshot, stamp: bytes) -> bytes:
    groups = []
    for part in snapshot.state.parts:
        groups.append({str(number): array for number, array in enumerate(part)})
    groups.append({"at": np.array([snapshot.latest, snapshot.state.events, snapshot.entries_read], np.int64)})
    if snapshot.pending:
        groups += _split_events(snapshot.pending)
    return pa.compress(_pack(groups, stamp), CODEC, asbytes=True)  # a state's empty slots then take no room


def unpack_snapshot(data: bytes | None, stamp: bytes, model: bytes, user: int) -> Snapshot | None:
    """Returns None if there are no bytes, or they are damaged, or were packed with another `stamp`."""
    if not data:
        return None
    try:
        groups = _unpack(pa.CompressedInputStream(pa.BufferReader(data), CODEC).read(), stamp)
    except OSError:
        return None
    if groups is None:
        return None
    parts = [tuple(group.values()) for group in groups[: len(PART_NAMES)]]
    position, *pending = groups[len(PART_NAMES) :]
    latest, events, entries_read = position["at"].tolist()
    state = UserState(model, user, latest, events, *parts)
    return Snapshot(state, entries_read, _join_events(pending) if pending else None)


def pack_events(events: Featurised, stamp: bytes) -> bytes:
    return zlib.compress(_pack(_split_events(events), stamp), level=1)


def unpack_events(data: bytes, stamp: bytes) -> Featurised | None:
    """Returns None if the bytes are damaged."""
    try:
        groups = _unpack(zlib.decompress(data), stamp)
    except zlib.error:
        return None
    return _join_events(groups) if groups else None


def _split_events(events: Featurised) -> list[_Group]:
    assert events.key is not None
    return [{"user": events.user, "time": events.time, "key": events.key}, events.fields, events.next_item_fields]


def _join_events(groups: list[_Group]) -> Featurised:
    common, fields, next_item_fields = groups
    return Featurised(common["user"], common["time"], fields, next_item_fields, common["key"])


def _pack(groups: list[_Group], stamp: bytes) -> bytes:
    header = []
    payload = []
    for group in groups:
        header.append([(name, array.dtype.str, array.shape) for name, array in group.items()])
        payload += [array.tobytes() for array in group.values()]
    content = b"".join([json.dumps(header).encode(), b"\n", *payload])
    return xxhash.xxh3_64_digest(stamp + content) + content


def _unpack(data: bytes, stamp: bytes) -> list[_Group] | None:
    content = data[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(stamp + content) != data[:_CHECKSUM_BYTES]:
        return None
    offset = content.index(b"\n") + 1
    groups = []
    for entries in json.loads(content[:offset]):
        group = {}
        for name, dtype, shape in entries:
            values = np.frombuffer(content, dtype, math.prod(shape), offset)
            group[name] = values.reshape(shape).copy()  # the buffer is not aligned
            offset += values.nbytes
        groups.append(group)
    return groups

"""Named arrays as bytes: a checksum, a line of JSON with their types and shapes, and their content."""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

_CHECKSUM_BYTES = 8


def packed(groups: Sequence[Mapping[str, np.ndarray]], stamp: bytes) -> bytes:
    header = json.dumps([[(name, x.dtype.str, x.shape) for name, x in group.items()] for group in groups])
    content = b"".join([header.encode(), b"\n", *(x.tobytes() for group in groups for x in group.values())])
    return xxhash.xxh3_64_digest(stamp + content) + content


def unpacked(data: bytes, stamp: bytes) -> list[dict[str, np.ndarray]] | None:
    """Returns None if the bytes are damaged, or were packed with another `stamp`."""
    checksum, content = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(stamp + content) != checksum:
        return None
    start, groups = content.index(b"\n") + 1, list[dict[str, np.ndarray]]()
    for group in json.loads(content[:start]):
        groups.append({})
        for name, dtype, shape in group:
            groups[-1][name] = (array := np.frombuffer(content, dtype, math.prod(shape), start)).reshape(shape).copy()
            start += array.nbytes
    return groups

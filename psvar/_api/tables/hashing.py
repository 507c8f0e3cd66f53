"""Keys for ids that are text."""

import hashlib
from typing import Any

import numpy as np

from psvar._data.dtypes import Array
from psvar._errors import UsageError


def hash_keys(values: Any) -> Array:
    """int64 keys for strings or bytes, the same in every process and release. Needs no job.

    `values` is one of them, or a list or array of any shape, which the result keeps. A key is the
    8-byte BLAKE2b digest of the UTF-8 bytes, read as a little-endian integer.

    >>> psvar.hash_keys(["user 7", b"user 7"])
    array([-472783478612672237, -472783478612672237])
    """
    items = np.asarray(values, object)
    digests = bytearray()
    for item in items.flat:
        data = item.encode(errors="surrogatepass") if isinstance(item, str) else item
        if not isinstance(data, bytes):
            place = [int(each) for each in np.unravel_index(len(digests) // 8, items.shape)]
            raise UsageError(
                f"values{place or ''} is the {type(item).__name__} {item!r:.60}, and hash_keys "
                "takes strings or bytes, in lists of equal lengths. Integers are keys as they are. "
                'Give a missing value a name, such as "".'
            )
        digests += hashlib.blake2b(data, digest_size=8).digest()
    return np.frombuffer(digests, "<i8").astype(np.int64).reshape(items.shape)

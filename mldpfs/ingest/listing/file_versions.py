"""Which file versions prove that a file is unchanged.

`Last-Modified` and a remote `mtime` count whole seconds, and a weak ETag (`W/`) may stay while the bytes change.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

_STRONG_VERSION = r"^(stat|etag|id):|[:,](?:(ETag|etag)=([^W]|W[^/])|(generation|md5Hash|sha256|blob_id|created)=)"


def is_strong_version(version: str) -> bool:
    return re.search(_STRONG_VERSION, version) is not None


def mask_strong_versions(versions: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.match_substring_regex(versions, _STRONG_VERSION)

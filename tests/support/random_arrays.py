"""Random nested Arrow arrays in which every leaf value carries a marker of its row."""

import numpy as np
import pyarrow as pa

SECRET, PUBLIC = b"SECRET__", b"public__"
LEAVES = ["string", "large_string", "string_view", "binary", "fixed_binary", "int64", "dictionary", "ordered"]
CONTAINERS = ["struct", "list", "large_list", "fixed_list", "map"]


def build_marked_array(rng, is_secret, depth):
    """Return an array with SECRET in each slot where `is_secret` is true, and in the slots under its nulls."""
    count = len(is_secret)
    is_null = rng.random(count) < rng.choice([0, 0.3])
    is_secret = is_secret | is_null
    validity = pa.py_buffer(np.packbits(~is_null, bitorder="little")) if is_null.any() else None
    name = rng.choice(CONTAINERS if depth else LEAVES)
    if name == "struct":
        fields = [build_marked_array(rng, is_secret, depth - 1), build_marked_array(rng, is_secret, 0)]
        data_type = pa.struct({"a": fields[0].type, "b": fields[1].type})
        return pa.Array.from_buffers(data_type, count, [validity], children=fields)
    if name == "fixed_list":
        items = build_marked_array(rng, np.repeat(is_secret, 2), depth - 1)
        return pa.Array.from_buffers(pa.list_(items.type, 2), count, [validity], children=[items])
    if name in CONTAINERS:
        lengths = rng.integers(0, 3, count)
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64 if name == "large_list" else np.int32)
        items = build_marked_array(rng, np.repeat(is_secret, lengths), depth - 1)
        if name == "map":
            keys = pa.array(_build_markers(np.repeat(is_secret, lengths)), pa.string())
            data_type = pa.map_(keys.type, items.type)
            items = pa.StructArray.from_arrays([keys, items], fields=[data_type.key_field, data_type.item_field])
        else:
            data_type = pa.large_list(items.type) if name == "large_list" else pa.list_(items.type)
        return pa.Array.from_buffers(data_type, count, [validity, pa.py_buffer(offsets)], children=[items])

    markers = _build_markers(is_secret)
    if name in ("dictionary", "ordered"):
        indices = pa.Array.from_buffers(pa.int32(), count, [validity, pa.py_buffer(np.arange(count, dtype=np.int32))])
        return pa.DictionaryArray.from_arrays(indices, pa.array(markers, pa.string()), ordered=name == "ordered")
    if name in ("int64", "fixed_binary"):
        data = pa.py_buffer(b"".join(marker[:8] for marker in markers))
        return pa.Array.from_buffers(pa.int64() if name == "int64" else pa.binary(8), count, [validity, data])
    array = pa.array(markers, getattr(pa, name)())
    return pa.Array.from_buffers(array.type, count, [validity, *array.buffers()[1:]])


def _build_markers(is_secret):
    return [(SECRET if secret else PUBLIC) + b"%05d" % index for index, secret in enumerate(is_secret)]

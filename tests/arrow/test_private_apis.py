"""Tests that fail if an undocumented behaviour of pyarrow that mldpfs/arrow relies on changes."""

import pyarrow as pa
import pytest

from mldpfs.arrow.types import is_dictionary_overflow


def test_dictionary_overflow_is_recognized_by_its_message():
    data_type = pa.dictionary(pa.int8(), pa.string())
    chunks = [pa.array([f"{prefix}{index}" for index in range(100)], data_type) for prefix in "ab"]
    with pytest.raises(pa.ArrowInvalid) as raised:
        pa.chunked_array(chunks).unify_dictionaries()
    assert is_dictionary_overflow(raised.value)
    assert not is_dictionary_overflow(pa.ArrowInvalid("another error"))

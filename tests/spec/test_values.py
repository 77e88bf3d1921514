import os

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mldpfs.errors import Corrupt, InvalidArgument
from mldpfs.spec.byte_sizes import parse_size
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.path_encoding import decode_path, encode_path
from mldpfs.spec.refs import Ref


@pytest.mark.parametrize(
    ("text", "ref"),
    [
        ("pets", Ref(None, "pets")),
        ("/pets@1", Ref("/", "pets", None, (1,))),
        ("./a:b@c/pets:labels@2.1", Ref("./a:b@c", "pets", "labels", (2, 1))),
        ("s3://bucket/ml/pets@1.2.0", Ref("s3://bucket/ml", "pets", None, (1, 2, 0))),
        ("http://host:80/pets:labels@2", Ref("http://host:80", "pets", "labels", (2,))),
    ],
)
def test_references_round_trip(text, ref):
    assert Ref.parse(text) == ref
    assert str(ref) == text


@pytest.mark.parametrize(
    "text", ["", "..", "s3://bucket", "pets@", "pets@1.2.3.4", "a b", "sftp://me:secret@host/x/pets"]
)
def test_malformed_reference_is_rejected(text):
    with pytest.raises(InvalidArgument) as caught:
        Ref.parse(text)
    assert "secret" not in str(caught.value)


@given(st.binary())
@example("\U0010ff80".encode() + b"\x80")
def test_any_file_name_round_trips_through_utf8(name):
    assert os.fsencode(decode_path(encode_path(os.fsdecode(name)).encode().decode())) == name


def test_parse_size_accepts_units_and_rejects_other_text():
    assert [parse_size(size) for size in ("200MB", "1TiB", "1.5 k", 7)] == [200 * 10**6, 2**40, 1500, 7]
    with pytest.raises(InvalidArgument, match="200MB"):
        parse_size("lots")


def test_object_id_of_compression_bomb_is_rejected():
    with pytest.raises(Corrupt):
        ObjectId.parse(f"{'0' * 64}:100:{2**30}:{'0' * 16}")

"""The stored bytes of manifests, log entries and terms, as literals: a rename in Python must not change them."""

import base64
import json
from dataclasses import replace

import pyarrow as pa
import pytest

from mldpfs.errors import Corrupt
from mldpfs.spec.log_entries import decode_entries, encode_entries
from mldpfs.spec.manifest import Group, IndexRun, Manifest, Page
from mldpfs.spec.terms import Terms

OBJECT_ID = "0" * 64 + ":3:3:" + "0" * 16
SCHEMA = pa.schema({"id": pa.int64()})
PAGES = (Page(2, 1, OBJECT_ID),)
GROUP = Group(("id",), PAGES)
MANIFEST = Manifest(
    SCHEMA,
    key="id",
    row_count=2,
    size=16,
    block_bytes=100,
    blocks=(Page(2, 1, OBJECT_ID, "AAAA"),),
    groups=(GROUP,),
    selection=Group(("selected",), PAGES),
    indexes={"id": (IndexRun(GROUP, 0),)},
    appends=(1,),
    tables={"tree": PAGES},
    meta={"description": "é"},
    classes={"id": PAGES},
)
MANIFEST_JSON = (
    '{"appends":[1],"block_bytes":100,"blocks":[{"entries":1,"inline":"AAAA","object":"OBJECT","rows":2}],'
    '"classes":{"id":PAGES},"features":["classes"],"format":2,"groups":[{"columns":["id"],"pages":PAGES}],'
    '"indexes":{"id":[{"group":{"columns":["id"],"pages":PAGES},"offset":0}]},"key":"id","kind":"table",'
    '"meta":{"description":"\\u00e9"},"packed":[],"rows":2,"schema":"SCHEMA",'
    '"selection":{"columns":["selected"],"pages":PAGES},"size":16,"tables":{"tree":PAGES}}'
)
MANIFEST_BYTES = (
    MANIFEST_JSON.replace("PAGES", '[{"entries":1,"inline":null,"object":"OBJECT","rows":2}]')
    .replace("OBJECT", OBJECT_ID)
    .replace("SCHEMA", base64.b64encode(SCHEMA.serialize()).decode())
    .encode()
)
HEADER = {"id": "1", "time": "2030-01-01T00:00:00+00:00", "author": "ann"}
PUBLISH = {"op": "publish", **HEADER, "version": "1.0.0", "manifest": OBJECT_ID, "kind": "table", "schema": "a"}
PUBLISH |= {"rows": 2, "size": 16}


def test_manifest_has_fixed_bytes():
    assert MANIFEST.to_bytes() == MANIFEST_BYTES
    assert Manifest.from_bytes(MANIFEST_BYTES) == MANIFEST
    assert Manifest.from_bytes(MANIFEST_BYTES).to_bytes() == MANIFEST_BYTES


def test_manifest_without_classes_has_format_1():
    document = json.loads(replace(MANIFEST, classes={}).to_bytes())
    assert document["format"] == 1
    assert not {"classes", "features"} & document.keys()


def test_manifest_preserves_metadata_that_strict_json_lacks():
    manifest = replace(MANIFEST, meta={"description": "\udc80", "limit": float("inf"), "seed": 2**70})
    assert Manifest.from_bytes(manifest.to_bytes()) == manifest


@pytest.mark.parametrize(
    "change",
    [{"rows": True}, {"size": -1}, {"size": 2**62}, {"kind": "\udc80"}, {"meta": {"tags": "a"}}, {"unknown": 1}],
)
def test_manifest_with_invalid_field_is_corrupt(change):
    with pytest.raises(Corrupt, match="malformed"):
        Manifest.from_bytes(json.dumps(json.loads(MANIFEST_BYTES) | change).encode())


def test_log_file_has_fixed_bytes():
    entry = {"op": "revoke", **HEADER, "claim": "c"}
    expected = (
        b'{"format": 1, "entries": [{"op": "revoke", "id": "1", "time": "2030-01-01T00:00:00+00:00", '
        b'"author": "ann", "claim": "c"}]}\n8b479e3a01ff703c\n'
    )
    assert encode_entries([entry]) == expected
    assert decode_entries(expected, "the log") == [entry]


def test_log_entry_preserves_unknown_keys_and_lone_surrogates():
    entry = PUBLISH | {"unknown": [1], "message": "\udc80", "pins": ["/\udc80/a@1.0.0"], "inherits": {"\udc80": {}}}
    assert decode_entries(encode_entries([entry]), "the log") == [entry]


@pytest.mark.parametrize(
    "change",
    [
        {"version": "1.0.0\n"},
        {"rows": "2"},
        {"time": "yesterday"},
        {"message": None},
        {"pins": ["a@1"]},
        {"inherits": {"a": {"expires": "never"}}},
        {"successors": [PUBLISH]},
        {"op": "terms"},
        {"op": "purge"},
    ],
)
def test_invalid_log_entry_is_rejected(change):
    with pytest.raises(ValueError):
        decode_entries(encode_entries([PUBLISH | change]), "the log")


def test_terms_have_fixed_keys():
    terms = Terms("MIT", ("research",), "2030-01-01T00:00:00+00:00", ("email",))
    expected = (
        '{"licence": "MIT", "purposes": ["research"], "expires": "2030-01-01T00:00:00+00:00", "personal": ["email"]}'
    )
    assert json.dumps(terms.to_dict()) == expected
    assert Terms.from_dict(json.loads(expected)) == terms
    assert Terms().to_dict() == {}

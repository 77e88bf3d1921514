"""The keys and digests that a publish stores, as literals: a rename in Python must not change them."""

import json

import pyarrow as pa

import mldpfs
from mldpfs.spec.manifest import Manifest
from mldpfs.store.factory import open_store
from mldpfs.versions.commit.publisher import _compute_schema_digest

HEADER_KEYS = {"op", "id", "time", "author"}


def test_claim_and_publish_entry_have_fixed_keys(isolation):
    claims = []

    def iter_rows():
        claims.extend(map(json.loads, open_store().read_directory("gc/claims").values()))
        yield {"a": 1}

    mldpfs.write(iter_rows(), "t")
    assert [claim.keys() - HEADER_KEYS for claim in claims] == [{"name", "machine", "pid"}]
    [entry] = json.loads((isolation / "store/logs/t/0000000001").read_text().splitlines()[0])["entries"]
    assert entry.keys() - HEADER_KEYS == {
        "version",
        "parent",
        "message",
        "manifest",
        "kind",
        "schema",
        "rows",
        "size",
        "role",
    }


def test_schema_digest_is_fixed():
    """The digest hashes pyarrow's text for each type. If that text changes, versions get a new schema number."""
    schema = pa.schema(
        {
            "id": pa.int64(),
            "x": pa.list_(pa.float32(), 2),
            "y": pa.list_(pa.field("element", pa.string())),
            "s": pa.struct({"a": pa.timestamp("us", "UTC")}),
            "d": pa.dictionary(pa.int32(), pa.string()),
        }
    )
    assert _compute_schema_digest(Manifest(schema, key="id")) == "3b74125e627212fb"

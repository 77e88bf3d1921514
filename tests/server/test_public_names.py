"""Route, schema, metric and error names are public, so renaming Python code must not change them."""

import json

import pytest

import mldpfs
from mldpfs import errors
from mldpfs.server.http.errors import translate_error
from mldpfs.server.limits import RequestTimeout, RequestTooLarge
from mldpfs.spec.redaction import PackRedacted

OPERATION_IDS = """
    about describe_version health list_logs list_versions permit_object prometheus read_cell read_diff read_file
    read_lineage read_loader_options read_log read_object read_profile read_redacted_pack read_rows read_schema
    search_datasets sign_in
"""
SCHEMA_NAMES = "Column Detail Diff Entry Lineage LoaderOptions Match Profile Refusal RowChange RowPage"


def test_openapi_names(serve):
    document = serve().get("/openapi.json").json()
    operations = [operation for path in document["paths"].values() for operation in path.values()]
    assert sorted(operation["operationId"] for operation in operations) == OPERATION_IDS.split()
    assert sorted(document["components"]["schemas"]) == SCHEMA_NAMES.split()


def test_metric_names_and_route_labels(serve):
    server = serve()
    server.get("/health")
    metrics = server.get("/metrics").data.decode()
    assert 'mldpfs_requests_total{route="health",status="200"} 1.0' in metrics
    assert 'mldpfs_sent_bytes_total{route="health"} 15.0' in metrics
    assert 'mldpfs_reply_seconds_count{route="health"} 1.0' in metrics


def test_listing_keys(serve):
    mldpfs.write({"id": [1]}, "pets")
    [entry] = serve().get("/v1/store", directory="logs/pets").json()
    assert list(entry) == ["name", "size", "is_directory"]


@pytest.mark.parametrize(
    ("error_type", "status", "name"),
    [
        (errors.InvalidArgument, 400, "InvalidArgument"),
        (errors.BadData, 400, "BadData"),
        (errors.NotPermitted, 403, "NotPermitted"),
        (PackRedacted, 403, "PackRedacted"),
        (errors.NotFound, 404, "NotFound"),
        (RequestTooLarge, 413, "TooLarge"),
        (errors.Corrupt, 502, "Corrupt"),
        (errors.AccessDenied, 502, "AccessDenied"),
        (errors.StoreUnavailable, 503, "StoreUnavailable"),
        (RequestTimeout, 504, "TooSlow"),
    ],
)
def test_error_names(error_type, status, name):
    response = translate_error(error_type("text"))
    assert (response.status_code, json.loads(response.body)) == (status, {"error": name, "message": "text"})


def test_json_column_values_are_parsed(serve):
    rows = [{"meta": {"a": 1}, "calls": [{"args": {"q": 1}}]}, {"meta": {"b": [2.5]}, "calls": [{"args": {}}]}]
    mldpfs.write(rows, "chats")
    server = serve()
    assert server.get("/v1/datasets/chats/schema").json()[0]["type"] == "json"
    assert server.get("/v1/datasets/chats/rows").json()["rows"] == rows

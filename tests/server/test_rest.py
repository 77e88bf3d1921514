"""The REST API."""

import base64
import datetime
import decimal
import random
import subprocess
import sys
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import mldpfs
from mldpfs.cli import main
from mldpfs.server.main import create_server
from mldpfs.table.storage.table import Table
from mldpfs.versions.settings import Settings

PEOPLE = [
    {"id": 2 * row, "label": "abc"[row % 3], "split": "test" if row % 4 == 0 else "train", "score": row / 2}
    for row in range(600)
]
LARGE_CONTENT = random.Random(0).randbytes(700_000)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
FILES = {
    "big.bin": LARGE_CONTENT,
    "a b/ü%#?'.png": PNG,
    "empty": b"",
    "empty\n": b"another file",
    "page.html": b"<script>alert(1)</script>",
    "drawing.svg": b"<svg xmlns='http://www.w3.org/2000/svg' onload='alert(1)'/>",
    "fake.png": b"<html><script>alert(1)</script>",
}


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rest")
    store = str(directory / "store")
    mldpfs.write(PEOPLE[:500], f"{store}/people", key="id", block_size="2kB", message="first")
    mldpfs.write(PEOPLE[500:], f"{store}/people", append=True)
    for name, data in FILES.items():
        (directory / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "files" / name).write_bytes(data)
    mldpfs.import_data(str(directory / "files"), f"{store}/files", block_size="200kB")
    return store


@pytest.fixture(scope="module")
def server(store_path, serve_for_module):
    return serve_for_module(store_path)


def get_status_and_message(response):
    return response.status, response.json()["message"]


def test_names_versions_schema_lineage_and_diff(server):
    assert {"files", "people"} <= {dataset["name"] for dataset in server.get_json("/v1/datasets")}
    assert [dataset["ref"] for dataset in server.get_json("/v1/datasets", q="SCORE lab")] == ["people@1.1.0"]
    detail = server.get_json("/v1/datasets/people@1.0")
    assert (detail["ref"], detail["rows"], detail["key"], detail["refusal"]) == ("people@1.0.0", 500, "id", None)
    versions = server.get_json("/v1/datasets/people/versions")
    assert [(entry["version"], entry["message"], entry["parent"]) for entry in versions] == [
        ("1.1.0", "", "1.0.0"),
        ("1.0.0", "first", None),
    ]
    assert [column["type"] for column in server.get_json("/v1/datasets/people/schema")] == [
        "int64",
        "string",
        "string",
        "double",
    ]
    assert pa.ipc.open_stream(server.get("/v1/datasets/people/schema", format="arrow").data).schema.names == list(
        PEOPLE[0]
    )
    edges = server.get_json("/v1/datasets/people/lineage")["edges"]
    assert edges == [{"from": "people@1.0.0", "to": "people@1.1.0", "relation": "previous"}]
    rows = server.get_json("/v1/datasets/people/diff", against="people@1.0.0")["rows"]
    assert (rows["added"]["count"], rows["added"]["first"][0], rows["removed"]["count"]) == (100, 1000, 0)


def test_diff_returns_out_of_range_keys_as_text(serve, tmp_path):
    days = pa.array([0, 3_000_000], pa.date32())
    for count in (1, 2):
        mldpfs.write({"day": days[:count]}, tmp_path / "days", key="day")
    rows = serve(str(tmp_path)).get_json("/v1/datasets/days/diff", against="days@1.0.0")["rows"]
    assert rows["added"] == {"count": 1, "first": ["10183-09-21"]}


def test_responses_match_openapi_schemas(server):
    document = server.get_json("/openapi.json")
    checked_count = 0
    for path, operations in document["paths"].items():
        schema = operations.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        schema = schema.get("application/json", {}).get("schema", {})
        if name := schema.get("items", schema).get("$ref"):
            body = server.get_json(path.format(ref="people"), **({"against": "people@1.0"} if "diff" in path else {}))
            declared = document["components"]["schemas"][name.rpartition("/")[2]]["properties"]
            assert set(body[0] if isinstance(body, list) else body) == set(declared), path
            checked_count += 1
    assert checked_count == 9


def test_pages_cover_every_row_once_in_json_and_arrow(server):
    rows, page = [], {"next": 0, "ref": "people"}
    while page["next"] is not None:
        page = server.get_json(f"/v1/datasets/{page['ref']}/rows", offset=page["next"], limit=170)
        rows += page["rows"]
    assert rows == PEOPLE
    response = server.get("/v1/datasets/people/rows", offset=10, limit=300, format="arrow", columns="score,id")
    assert (
        pa.ipc.open_stream(response.data)
        .read_all()
        .equals(pa.Table.from_pylist(PEOPLE[10:310]).select(["score", "id"]))
    )
    assert [response.headers[f"Mldpfs-{name}"] for name in ("Ref", "Total", "Next")] == ["people@1.1.0", "600", "310"]
    assert server.get_json("/v1/datasets/people/rows", offset=9999)["rows"] == []


def test_rows_by_key_range_split_and_condition(server):
    def query_ids(**fields):
        return [row["id"] for row in server.get_json("/v1/datasets/people/rows", **fields)["rows"]]

    assert query_ids(key=[1100, 3, 4]) == [1100, 4]
    assert query_ids(key_from=996, key_before=1004) == [996, 998, 1000, 1002]
    assert query_ids(where="label = 'a' and score < 13", split="test") == [0, 24, 48]
    assert query_ids(where="label = 'a' and score < 13", key=[6, 8]) == [6]
    named = server.get_json("/v1/datasets/files/rows", key_from="a b/ü%#?'", key_before="b", columns="path")
    assert named["rows"] == [{"path": "a b/ü%#?'.png"}]


def test_every_type_survives_json(server, store_path):
    table = pa.table(
        {
            "big": [2**63 - 1, None],
            "real": [float("nan"), float("-inf")],
            "raw": [b"\xff\0", None],
            "money": [decimal.Decimal("1.10"), None],
            "when": pa.array([1_000_000_001, None], pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2024, 2, 29), None],
            "wait": pa.array([1500, None], pa.duration("ms")),
            "kind": pa.array(["é", None]).dictionary_encode(),
            "boxes": [[{"at": [1.5]}], []],
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(40, dtype=np.int8).reshape(2, 4, 5)),
            "image": [{"bytes": PNG, "path": "x"}, None],
        }
    )
    mldpfs.write(table, f"{store_path}/types")
    first, second = server.get_json("/v1/datasets/types/rows")["rows"]
    assert first == {
        "big": 2**63 - 1,
        "real": "nan",
        "raw": "/wA=",
        "money": "1.10",
        "when": "1970-01-01 00:00:01.000000001Z",
        "day": "2024-02-29",
        "wait": "0:00:01.500000",
        "kind": "é",
        "boxes": [{"at": [1.5]}],
        "tensor": list(range(20)),
        "image": {"bytes": base64.b64encode(PNG).decode(), "path": "x"},
    }
    assert (second["big"], second["real"], second["boxes"]) == (None, "-inf", [])
    preview = server.get_json("/v1/datasets/types/rows", format="preview")["rows"][0]
    assert (preview["big"], preview["image"]) == (str(2**63 - 1), {"bytes": len(PNG), "picture": True})
    assert preview["tensor"].endswith("15, … 20 items]")
    assert server.get("/v1/datasets/types/cells/0/image").data == PNG
    assert server.get("/v1/datasets/types/cells/1/image").status == 404
    assert [column["nulls"] for column in server.get_json("/v1/datasets/types/profile")["columns"]] == [
        1,
        0,
        1,
        1,
        1,
        1,
        1,
        1,
        0,
        0,
        1,
    ]


def test_extreme_values_return_result_or_remedy(server, store_path):
    columns = {"wide": [1e308, -1e308], "far": pa.array([2**62, 0], pa.duration("s")), "list": [[1] * 30, []]}
    mldpfs.write(columns, f"{store_path}/extremes")
    assert sum(server.get_json("/v1/datasets/extremes/profile")["columns"][0]["histogram"]["counts"]) == 2
    assert "format=arrow" in get_status_and_message(server.get("/v1/datasets/extremes/rows"))[1]
    assert server.get_json("/v1/datasets/extremes/rows", columns="wide,list", offset=1)["rows"] == [
        {"wide": -1e308, "list": []}
    ]


def test_the_profile_counts_classes_by_split_and_bins_numbers(server):
    ids, label, split, score = server.get_json("/v1/datasets/people/profile")["columns"]
    assert split["classes"][0][0] == "train"
    assert set(label["by_split"]) == {"a", "b", "c"}
    assert sum(ids["histogram"]["counts"]) == ids["rows"] <= 600
    assert (score["histogram"]["min"], score["histogram"]["max"]) == (0, 299.5)


def test_a_package_shows_only_the_rows_that_it_selects(server, store_path):
    rows = [{"id": row, "label": "ab"[row % 2], "blob": bytes([row]) * 20_000} for row in range(40)]
    mldpfs.package(f"{store_path}/odd", mldpfs.write(rows, f"{store_path}/all", key="id"), where="label = 'b'")
    page = server.get_json("/v1/datasets/odd/rows", key=[2, 3])
    assert [row["id"] for row in page["rows"]] == [3]
    assert server.get(f"/v1/datasets/odd/cells/{page['positions'][0]}/blob").data == rows[3]["blob"]
    assert server.get("/v1/datasets/odd/cells/2/blob").data != rows[2]["blob"]
    assert server.get_json("/v1/datasets/odd/profile")["columns"][1]["classes"] == [["b", 20]]


def test_files_are_complete_and_only_images_are_inline(server):
    for name, data in FILES.items():
        response = server.get(f"/v1/datasets/files/files/{quote(name)}")
        assert response.data == data
        expected = ("image/png", "inline") if data == PNG else ("application/octet-stream", "attachment")
        assert (response.headers["Content-Type"], response.headers["Content-Disposition"].partition(";")[0]) == expected
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        assert response.headers["Content-Security-Policy"].startswith("sandbox")
    assert server.get("/v1/datasets/files/files/big.bin", method="HEAD").headers["Content-Length"] == str(
        len(LARGE_CONTENT)
    )


@settings(max_examples=40)
@given(st.integers(0, len(LARGE_CONTENT) - 1), st.integers(0, len(LARGE_CONTENT)))
def test_any_range_of_a_file_across_packs(server, start, length):
    response = server.get("/v1/datasets/files/files/big.bin", {"Range": f"bytes={start}-{start + length}"})
    assert (response.status, response.data) == (206, LARGE_CONTENT[start : start + length + 1])
    assert response.headers["Content-Range"] == f"bytes {start}-{start + len(response.data) - 1}/{len(LARGE_CONTENT)}"


def test_suffix_open_invalid_and_conditional_ranges(server):
    def request_range(text, **headers):
        response = server.get("/v1/datasets/files/files/big.bin", {"Range": text, **headers})
        return response.status, response.data

    assert request_range("bytes=-5") == request_range("bytes=699995-") == (206, LARGE_CONTENT[-5:])
    assert request_range("bytes=700000-")[0] == request_range("bytes=-0")[0] == 416
    assert (
        request_range("bytes=5-1")
        == request_range("bytes=0-1,4-5")
        == request_range("bytes=0-1", **{"If-Range": '"older"'})
        == (200, LARGE_CONTENT)
    )


@pytest.mark.parametrize(
    ("path", "fields", "status", "expected_text"),
    [
        ("nobody", {}, 404, "there is no nobody"),
        ("nobody/versions", {}, 404, "there is no nobody"),
        ("people@7/rows", {}, 404, "no published version"),
        ("no way", {}, 400, "not a reference"),
        ("people/rows", {"limit": 10_001}, 400, "limit: Input should be less than or equal to 10000"),
        ("people/rows", {"wher": "id = 2"}, 400, "wher"),
        ("people/rows", {"columns": "age"}, 400, "no column 'age'"),
        ("people/rows", {"key": "x"}, 400, "has the type int64"),
        ("people/rows", {"where": "age > 1"}, 400, "age"),
        ("people/diff", {"against": "/elsewhere/people"}, 400, "only its own store"),
        ("people/files/x", {}, 400, "is a table"),
        ("people/cells/0/label", {}, 400, "not binary"),
        ("files/cells/-1/data", {}, 404, "no row at"),
        ("files/files/missing", {}, 404, "has no file"),
        ("files/nothing", {}, 404, "/openapi.json"),
    ],
)
def test_bad_requests_return_status_and_cause(server, path, fields, status, expected_text):
    actual_status, message = get_status_and_message(server.get(f"/v1/datasets/{quote(path)}", **fields))
    assert actual_status == status
    assert expected_text in message


def test_large_page_is_rejected(server, monkeypatch):
    monkeypatch.setattr("mldpfs.server.services.row_pages.MAX_PAGE_BYTES", 500_000)
    monkeypatch.setattr("mldpfs.server.services.row_pages.MAX_PAGE_VALUES", 1000)
    assert server.get("/v1/datasets/files/rows", format="arrow").status == 413
    assert server.get("/v1/datasets/files/rows", columns="path").status == 200
    assert "format=arrow" in get_status_and_message(server.get("/v1/datasets/people/rows", limit=251))[1]
    assert server.get("/v1/datasets/people/rows", limit=250).status == 200


def test_large_page_is_rejected_before_it_is_fully_read(server, store_path, monkeypatch):
    rows = [{"id": row, "text": f"{row:04}" * 2500} for row in range(200)]
    mldpfs.write(rows, f"{store_path}/texts", key="id", block_size="20kB")
    assert server.get_json("/v1/datasets/texts/rows", key=[7, 3] * 9, format="preview")["positions"] == [7, 3] * 9
    assert server.get_json("/v1/datasets/texts/rows", key=[7, 3] * 9)["rows"] == [rows[7], rows[3]] * 9
    read_counts, take = [], Table.take
    monkeypatch.setattr(
        Table,
        "take",
        lambda table, row_indices, *rest: read_counts.append(len(row_indices)) or take(table, row_indices, *rest),
    )
    monkeypatch.setattr("mldpfs.server.services.row_pages.MAX_PAGE_BYTES", 100_000)
    for fields in ({}, {"key": [5] * 200}):
        read_counts.clear()
        assert server.get("/v1/datasets/texts/rows", limit=200, **fields).status == 413
        assert 10 <= sum(read_counts) < 50


def test_unexpected_error_returns_json_500(server, monkeypatch):
    monkeypatch.setattr("mldpfs.server.routes.datasets.rank_cards", lambda *_: 1 / 0)
    response = server.get("/v1/datasets")
    assert (response.status, response.json()["error"]) == (500, "ZeroDivisionError")


def test_filter_cannot_access_files_or_network(server, tmp_path):
    secret = tmp_path / "secret.csv"
    secret.write_text("id\n2\n")
    before = server.get_metric("mldpfs_requests_total", route="health")
    for where in (
        f"id in (select id from '{secret}')",
        f"exists (from read_text('{server.url}/health'))",
        f"true); copy (select 1) to '{tmp_path}/written'; select (true",
    ):
        assert server.get("/v1/datasets/people/rows", where=where).status == 400
    assert list(tmp_path.iterdir()) == [secret]
    assert server.get_metric("mldpfs_requests_total", route="health") == before


def test_filter_is_killed_at_time_and_memory_limits(server, store_path, serve, monkeypatch):
    slow = "levenshtein(repeat(label, 30000), repeat(split, 6000)) > 0"
    short_timeout_server = serve(store_path, request_seconds=1)
    status, message = get_status_and_message(short_timeout_server.get("/v1/datasets/people/rows", where=slow))
    assert (status, "limit of 1 s" in message) == (504, True)
    assert short_timeout_server.get("/health").status == 200
    monkeypatch.setattr("mldpfs.server.services.filter_process.MAX_FILTER_MEMORY_BYTES", 1 << 20)
    assert server.get("/v1/datasets/people/rows", where=slow).status == 413


def test_slow_store_causes_timeout_response(proxy, s3_store, serve):
    mldpfs.write(PEOPLE, f"{s3_store}/people")
    server = serve(s3_store, request_seconds=0.5)
    proxy.inject_delay(30)
    assert server.get("/v1/datasets/people/rows").json()["error"] == "TooSlow"
    proxy.clear_faults()
    assert any(server.get("/v1/datasets/people/rows").status == 200 for _ in range(40))


def test_with_a_token_only_the_page_and_the_health_check_are_open(store_path, serve):
    server = serve(store_path, token="sesame")
    for path in server.get("/openapi.json", {"Authorization": "Bearer sesame"}).json()["paths"]:
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Cookie": "mldpfs_session=sesame"}):
            assert server.get(path, headers).status == (200 if path == "/health" else 401)
    assert server.get("/").status == server.get("/page/main.js").status == 200
    assert server.get("/page/%2e%2e/app.py").status == 404
    cookie = server.get("/v1/session", {"Authorization": "Bearer sesame"}, "POST").headers["Set-Cookie"]
    assert "sesame" not in cookie
    assert server.get("/v1/datasets", {"Cookie": cookie.partition(";")[0]}).status == 200


def test_without_a_token_neither_other_sites_nor_a_proxys_clients_can_read(server):
    assert server.get("/v1/datasets", {"Host": "rebound.example:8642"}).status == 403
    assert server.get("/v1/datasets", {"Sec-Fetch-Site": "cross-site"}).status == 403
    assert server.get("/v1/datasets", {"Host": "localhost", "X-Forwarded-For": "192.0.2.7"}).status == 403  # by nginx
    assert {server.get("/v1/datasets", {"Host": host}).status for host in ("localhost:1", "[::1]:1", "127.0.0.1")} == {
        200
    }


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "cache-1.example"])
@pytest.mark.parametrize("token", [None, "short"])
def test_non_loopback_host_requires_token(host, token):
    with pytest.raises(mldpfs.MldpfsError, match="needs a token"):
        create_server(host, 0, 30, Settings(token=token))


def test_port_in_use_is_reported(server):
    result = CliRunner().invoke(main, ["serve", "--port", str(server.port)])
    assert result.exit_code == 1
    assert "already in use" in result.stderr


def test_library_works_without_server_dependencies(store_path):
    script = f"""
import sys
sys.modules.update(uvicorn=None, fastapi=None, urllib3=None)
import mldpfs, mldpfs.cli
assert len(mldpfs.open("{store_path}/people").to_arrow()) == 600 and mldpfs.search("people", store="{store_path}")
mldpfs.cli.main(["serve"])"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stderr == "Error: the server needs uvicorn: pip install 'mldpfs[server]'\n"

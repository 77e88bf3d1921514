"""The catalogue page shows the right pins, purposes and labels, and its code snippets run."""
# ruff: noqa: F811 (the tests take imported fixtures as arguments)

import datetime
import decimal
import io
import json
import os
import subprocess

import pyarrow as pa
import pytest
from PIL import Image
from playwright.sync_api import expect

import mldpfs
from mldpfs.arrow.json_type import JSON
from mldpfs.server.services.label_column import choose_label_column
from mldpfs.spec.manifest import Manifest
from tests.server.test_page import browser, open_route, page  # noqa: F401 (fixtures)

ROW_COUNT = 640
NULL_ROW_INDEX = 50


def test_lineage_and_overview_show_the_pins_of_a_package(page, serve):
    mldpfs.write({"id": [1, 2]}, "pets", key="id")
    mldpfs.write({"id": [3]}, "pets", append=True)
    labels = mldpfs.annotate("pets:labels", [{"id": key, "label": "cat"} for key in (1, 2, 3)])
    mldpfs.package("cats", "pets@1.0.0", labels, where="label = 'cat'")
    server = serve()
    open_route(page, server, "cats/lineage?reach=Far")
    edges = page.locator(".graph > path title").all_text_contents()
    assert {edge for edge in edges if edge.endswith("cats@1.0.0")} == {
        "pin: pets@1.0.0 → cats@1.0.0",
        "pin: pets:labels@1.0.0 → cats@1.0.0",
    }
    open_route(page, server, "cats")
    expect(page.locator(".pin")).to_have_text(["pets@1.0.0", "pets:labels@1.0.0"])
    expect(page.locator(".where")).to_have_text("where label = 'cat'")


def test_purpose_is_sent_only_for_its_dataset_and_can_be_changed(page, serve):
    for name in ("first", "second", "open"):
        mldpfs.write({"value": [1]}, name)
    for name in ("first", "second"):
        mldpfs.terms(name, purposes=["research", "audit"])
    server, request_urls = serve(), []
    page.on("request", lambda request: request_urls.append(request.url))
    open_route(page, server, "first/rows")
    for purpose in ("audit", "research"):
        page.select_option("[name=purpose]", purpose)
        page.click("text=Show the data")
        expect(page.locator(".notice b")).to_have_text(purpose)
        expect(page.locator("td")).to_have_text(["1"])
        if purpose == "audit":
            page.click("text=Change purpose")
    open_route(page, server, "second/rows")
    expect(page.locator("[name=purpose]")).to_be_visible()
    for location in ("open", "first/history?against=second"):
        open_route(page, server, location)
    urls_with_purpose = [url for url in request_urls if "purpose=" in url]
    assert {url.rpartition("purpose=")[2] for url in urls_with_purpose} == {"audit", "research"}
    assert all("/datasets/first" in url and "second" not in url for url in urls_with_purpose)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["labeler", "label"], "label"),
        (["label_source", "fine_label", "class_id"], "class_id"),
        (["category", "Label"], "Label"),
        (["classifier", "coarseLabel"], "coarseLabel"),
        (["labeler", "label_confidence", "classified_at", "name"], None),
    ],
)
def test_label_column_is_chosen_by_whole_words(names, expected):
    assert choose_label_column(Manifest(pa.schema([(name, pa.string()) for name in names]))) == expected


def test_captions_balance_and_snippets_use_only_the_label_column(page, serve):
    picture = io.BytesIO()
    Image.new("RGB", (8, 8), "teal").save(picture, "PNG")
    columns = {"labeler": ["ann"] * 4, "image": [picture.getvalue()] * 4}
    mldpfs.write(columns | {"label": ["cat", None, "cat", "dog"]}, "labelled")
    mldpfs.write(columns, "pictures")
    server = serve()
    open_route(page, server, "labelled")
    expect(page.locator("figcaption > :first-child")).to_have_text(["cat", "unlabelled", "cat", "dog"])
    expect(page.locator(".bars a")).to_have_text(["cat", "dog"])
    expect(page.locator("pre")).to_contain_text('encode=["label"]')
    open_route(page, server, "pictures")
    expect(page.locator("figcaption")).to_have_text([f"row {index}" for index in range(4)])


def create_table_with_nulls():
    """Return a table whose only nulls are in two adjacent rows: null cells, then nulls nested in cells."""

    def create_column(value, data_type, value_with_nested_null=None):
        values = [value] * ROW_COUNT
        values[NULL_ROW_INDEX : NULL_ROW_INDEX + 2] = None, value_with_nested_null
        return pa.array(values, data_type)

    annotation = pa.struct({"bbox": pa.list_(pa.float32(), 4), "category": pa.string(), "mask": pa.list_(pa.int32())})
    return pa.table(
        {
            "id": range(ROW_COUNT),
            "label": create_column("cat", pa.dictionary(pa.int8(), pa.string())),
            "time": create_column(datetime.datetime(2020, 1, 1), pa.timestamp("us", "UTC")),
            "day": create_column(datetime.date(2020, 1, 1), pa.date32()),
            "duration": create_column(datetime.timedelta(1), pa.duration("s")),
            "price": create_column(decimal.Decimal("1.5"), pa.decimal128(5, 1)),
            "count": create_column(1, pa.uint8()),
            "flag": create_column(True, pa.bool_()),
            "text": create_column("text", pa.string()),
            "blob": create_column(bytes(30_000), pa.binary()),
            "tokens": create_column([1], pa.list_(pa.int32()), [1, None]),
            "point": create_column({"x": 1.0}, pa.struct({"x": pa.float64()}), {"x": None}),
            "objects": create_column([{"bbox": [1] * 4, "category": "a", "mask": [1]}], pa.list_(annotation), [{}]),
            "arguments": pa.ExtensionArray.from_storage(JSON, create_column('{"a": 1}', pa.string())),
            "tags": create_column([("a", 1)], pa.map_(pa.string(), pa.int8())),
        }
    )


def test_tensorflow_snippet_reads_coco_polygons_and_crowd_masks(page, serve, tmp_path):
    pytest.importorskip("tensorflow")
    segmentations = [[[0, 0, 1, 0, 1, 1]], {"counts": [1, 3], "size": [2, 2]}]
    annotations = [
        {"id": index, "image_id": 0, "category_id": 1, "bbox": [0, 0, 1, 1], "iscrowd": index, "segmentation": mask}
        for index, mask in enumerate(segmentations)
    ]
    images = [{"id": index, "file_name": f"{index}.jpg", "width": 2, "height": 2} for index in range(64)]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]}
    (tmp_path / "coco.json").write_text(json.dumps(document))
    mldpfs.import_data(str(tmp_path / "coco.json"), "coco", format="coco")
    open_route(page, serve(), "coco")
    page.click("button:text-is('TensorFlow')")
    namespace = {}
    exec(page.locator("pre").text_content(), namespace)
    [batch] = namespace["dataset"]
    assert sorted(map(len, batch["annotations"]["bbox"].to_list())) == [0] * 63 + [2]


@pytest.mark.parametrize("framework", ["PyTorch", "TensorFlow"])
def test_loader_snippet_reads_every_row_despite_nulls(page, serve, framework):
    pytest.importorskip({"PyTorch": "torch", "TensorFlow": "tensorflow"}[framework])
    mldpfs.write(create_table_with_nulls(), "nulls", block_size="1MB")
    open_route(page, serve(), "nulls")
    page.click(f"button:text-is('{framework}')")
    snippet, namespace = page.locator("pre").text_content(), {}
    assert "num_workers" not in snippet
    exec(snippet, namespace)
    batches = namespace["loader"] if framework == "PyTorch" else (features for features, _ in namespace["dataset"])
    assert sorted(key for batch in batches for key in batch["id"].numpy().tolist()) == list(range(ROW_COUNT))


def test_fill_values_cover_a_null_that_the_profile_sample_misses(serve, monkeypatch):
    monkeypatch.setattr("mldpfs.server.services.column_profile._MAX_SEGMENTS_PER_GROUP", 1)
    mldpfs.write({"id": [0, 1], "score": [0.5, 1.5]}, "scores")
    mldpfs.write({"id": [2, 3], "score": [0.5, None]}, "scores", append=True)
    server = serve()
    assert server.get_json("/v1/datasets/scores/profile")["columns"][1]["nulls"] == 0
    assert server.get_json("/v1/datasets/scores/loader-options")["fill_null"] == [["score", 'float("nan")']]


@pytest.mark.fuse
def test_mount_snippet_does_not_collide_with_the_source_directory(page, serve, tmp_path):
    (tmp_path / "pets").mkdir()
    (tmp_path / "pets" / "cat.txt").write_text("meow")
    mldpfs.import_data(str(tmp_path / "pets"), "pets")
    open_route(page, serve(), "pets")
    page.click("button:text-is('Mount')")
    mountpoint = tmp_path / "mnt" / "pets@1.0.0"
    environment = os.environ | {"HOME": str(tmp_path)}
    subprocess.run(["sh", "-ec", page.locator("pre").text_content()], cwd=tmp_path, env=environment, check=True)
    try:
        assert (mountpoint / "cat.txt").read_text() == "meow"
    finally:
        subprocess.run(["mldpfs", "unmount", mountpoint], env=environment, check=True)

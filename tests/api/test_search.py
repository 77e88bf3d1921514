"""Searching a store, and setting descriptions and tags."""

import json

import pytest
from click.testing import CliRunner

import mldpfs
from mldpfs.api.search import describe
from mldpfs.cli import main


def search_names(text):
    return [card["name"] for card in mldpfs.search(text)]


def run_cli(*arguments):
    return CliRunner().invoke(main, arguments)


@pytest.fixture
def catalogue():
    for name, column in {"cats": "breed", "wildcats": "area", "zoo": "cats", "vets": "x", "streets": "Straße"}.items():
        mldpfs.write({column: [1]}, name)
    describe("vets", "Visits of cats and dogs", ["medical"])
    describe("streets", tags=["cats", "maps"])


def test_every_word_must_occur_and_better_matches_come_first(catalogue):
    assert search_names("CATS") == ["cats", "streets", "wildcats", "zoo", "vets"]
    assert search_names("cats medical") == ["vets"]
    assert search_names("tag:cats") == search_names("STRASSE") == ["streets"]
    assert search_names("column:cats") == ["zoo"]
    assert search_names("tag:cat") == search_names(".*") == []
    assert len(search_names("")) == 5
    assert mldpfs.search("dogs medical")[0]["matched"] == ["tags", "description"]


def test_archived_names_are_not_found(catalogue):
    mldpfs.archive("cats")
    assert "cats" not in search_names("cats")


def test_corrupt_name_does_not_hide_others(catalogue, isolation, caplog):
    (isolation / "store" / mldpfs.open("zoo").pinned.record.manifest_id.path).unlink()
    assert [card["name"] for card in mldpfs.search("cats", cache_size=0, cache_dir=str(isolation / "empty"))] == [
        *["cats", "streets", "wildcats", "vets"]
    ]
    assert "zoo is left out" in caplog.text


def test_describe_publishes_patch_that_later_versions_inherit():
    mldpfs.write({"x": [1]}, "t")
    assert describe("t", "Text", ["b", "a"]).version == describe("t", tags="a").version == (1, 0, 1)
    mldpfs.write({"x": [2]}, "t", append=True)
    mldpfs.write({"y": [2]}, "t")
    assert describe("t", untag="b").version == (2, 0, 1)
    assert [(card["description"], card["tags"]) for card in mldpfs.search("t")] == [("Text", ["a"])]
    describe("t", "", untag="a")
    assert mldpfs.open("t").pinned.table.manifest.meta == {}


def test_parts_and_packages_keep_their_description_their_pins_and_their_terms():
    mldpfs.write({"id": [1, 2]}, "t", key="id")
    describe("t", "The rows", ["raw"])
    mldpfs.annotate("t:labels", {"id": [1, 2], "label": ["a", "b"]})
    mldpfs.package("p", "t", "t:labels")
    for name in ("t:labels", "p"):
        before = mldpfs.open(name).pinned.record
        after = mldpfs.open(describe(name, f"About {name}")).pinned.record
        assert (after.version.patch, after.role, after.pins) == (1, before.role, before.pins)
    mldpfs.annotate("t:labels", {"id": [1, 2], "label": ["b", "b"]})
    mldpfs.package("p", refresh=True)
    assert {card["name"]: card["description"] for card in mldpfs.search("about")} == {
        "p": "About p",
        "t:labels": "About t:labels",
    }
    mldpfs.terms("t", purposes="research")
    with pytest.raises(PermissionError, match="research"):
        mldpfs.open(describe("p", "Again", purpose="research"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("none", {"description": "x"}, "there is no none"),
        ("t@1", {"description": "x"}, "numbered"),
        ("t", {"description": "x" * 10_001}, "at most 10,000"),
        ("t", {"tags": ["two words"]}, "no space"),
        ("t", {"tags": map(str, range(101))}, "at most 100 tags"),
    ],
)
def test_invalid_descriptions_are_rejected(name, options, message):
    mldpfs.write({"x": [1]}, "t")
    with pytest.raises(mldpfs.MldpfsError, match=message):
        describe(name, **options)


def test_describe_and_search_commands(catalogue):
    assert run_cli("describe", "zoo", "--description", "Big \x1b[31mbeasts", "--tag", "wild").stdout.endswith(
        "/zoo@1.0.1\n"
    )
    assert run_cli("search", "beasts", "tag:wild").stdout.splitlines()[1].split() == [
        *["zoo@1.0.1", "1", "wild", "tags,description", "Big", "\\x1b[31mbeasts"]
    ]
    assert json.loads(run_cli("search", "breed", "--json").stdout)[0]["columns"] == ["breed"]
    assert run_cli("search", "unicorns").stderr == "Nothing matches.\n"
    assert run_cli("describe", "zoo").exit_code == 2

"""Importing local directories."""

import os
import random
import socket
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mldpfs
from mldpfs.errors import BadData, InvalidArgument, NotFound
from mldpfs.external.file_info import SourceChanged
from mldpfs.external.reader import ExternalFileReader
from tests.support.trees import make_tree, read_file_contents, read_tree

ODD_NAMES = [
    "a b",
    "new\nline",
    "-rf",
    "*[x]{y}?",
    "é",
    "e\u0301",
    "\udcff\udc80",
    "\U0010ffff",
    "back\\slash",
    "x" * 255,
]


def import_and_open(*arguments, **options):
    return mldpfs.open(mldpfs.import_data(*arguments, **options))


def test_any_tree_round_trips(tmp_path, store):
    files = {name: os.fsencode(name) for name in ODD_NAMES} | {f"d/{name}/f": b"" for name in ODD_NAMES}
    files |= {
        "empty": b"",
        "void/inner": None,
        "\udcfe": None,
        ".hidden/run.sh": b"#!",
        "big": random.randbytes(300_000),
    }
    source = make_tree(tmp_path / "source \udcfd", files)
    (source / ".hidden/run.sh").chmod(0o700)
    mldpfs.export(mldpfs.import_data(source, "tree", block_size="16KiB"), tmp_path / "out")
    assert read_tree(tmp_path / "out") == read_tree(source)


@settings(max_examples=15)
@given(
    st.lists(
        st.dictionaries(
            st.from_regex(r"([ab]/){0,2}[0-9]", fullmatch=True), st.binary(max_size=900), min_size=1, max_size=12
        ),
        min_size=2,
        max_size=3,
    )
)
def test_each_version_holds_exactly_its_source(tmp_path_factory, states):
    home, previous_state, refs = tmp_path_factory.mktemp("states"), {}, []
    for state in states:
        for path in previous_state.keys() - state.keys():
            (home / "source" / path).unlink()
        make_tree(home / "source", {path: data for path, data in state.items() if previous_state.get(path) != data})
        refs.append(mldpfs.import_data(home / "source", home / "store/tree", block_size=600))
        previous_state = state
    assert [read_file_contents(mldpfs.open(ref)) for ref in refs] == states


def test_versions_follow_what_changed(tmp_path):
    source = make_tree(tmp_path / "source", {"x/a": b"1"})

    def import_version(**options):
        return mldpfs.import_data(source, "tree", **options).version

    assert import_version() == import_version() == import_version(checksum=True) == (1, 0, 0)
    (source / "x/a").chmod(0o755)
    assert import_version() == (1, 0, 1)
    (source / "x/a").write_bytes(b"2")
    assert import_version() == (1, 1, 0)
    assert import_version(pattern="{label}/*") == (2, 0, 0)


def test_pattern_captures_columns_and_warns_of_unmatched_files(tmp_path, caplog):
    files = {f"{split}/{label}/{n}.png": b"x" for split in ("train", "val") for label in "ab" for n in range(20)}
    dataset = import_and_open(
        make_tree(tmp_path / "source", files | {"README": b""}), "pets", pattern="{split}/{label}/*.png"
    )
    rows = dataset.to_arrow().to_pylist()
    assert dataset.schema.names == ["path", "size", "data", "split", "label"]
    assert sorted(row["path"] for row in rows) == sorted(files)
    assert all(row["path"].startswith(f"{row['split']}/{row['label']}/") for row in rows)
    assert [row["split"] for row in rows] == ["train"] * 40 + ["val"] * 40
    assert {row["label"] for row in rows[:10]} == {"a", "b"}
    assert "left out 1 of the files, such as 'README'" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("*", ["a.png"]),
        ("**", ["a.png", "d/b.png", "d/e/c1.txt"]),
        ("**/*.png", ["a.png", "d/b.png"]),
        ("d/**/c?.txt", ["d/e/c1.txt"]),
        ("./d/[!a].png", ["d/b.png"]),
        ("d/e/{letter:1}{number}.txt", ["d/e/c1.txt"]),
    ],
)
def test_patterns_match_like_globs(tmp_path, pattern, paths):
    source = make_tree(tmp_path / "source", dict.fromkeys(["a.png", "d/b.png", "d/e/c1.txt"], b""))
    assert sorted(read_file_contents(import_and_open(source, "tree", pattern=pattern))) == paths


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pattern": "{a}/{b}/*"}, NotFound, "such as 'x/a'"),
        ({"pattern": "{a}/{a}"}, InvalidArgument, "each capture once"),
        ({"pattern": "{a/*"}, InvalidArgument, "not a valid pattern"),
        ({"pattern": "[z-a]"}, InvalidArgument, "not a valid pattern"),
        ({"pattern": "{size}/*"}, InvalidArgument, "own column 'size'"),
        ({"key": "size"}, InvalidArgument, "is 'path'"),
        ({"sort_by": "data"}, InvalidArgument, "cannot sort"),
        ({"sort_by": "path", "hash_order": True}, InvalidArgument, "one order"),
        ({"format": "xml"}, InvalidArgument, "no format 'xml'"),
        ({"span": 3}, InvalidArgument, "SPAN"),
        ({"names": ["a"]}, InvalidArgument, "imported as files"),
    ],
)
def test_bad_option_publishes_nothing(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        mldpfs.import_data(make_tree(tmp_path / "source", {"x/a": b"1"}), "tree", **options)
    with pytest.raises(NotFound):
        mldpfs.open("tree")


def test_new_sort_order_repacks_files(tmp_path):
    source = make_tree(tmp_path / "source", {f"{n:03}": bytes([n]) * 1000 for n in range(200)})
    mldpfs.import_data(source, "tree", block_size=10_000)
    dataset = import_and_open(source, "tree", sort_by="path", block_size=10_000)
    assert list(read_file_contents(dataset).items()) == [(f"{n:03}", bytes([n]) * 1000) for n in range(200)]
    first_block = dataset.view.read_stored_block(0)["data"].to_pylist()
    assert len({cell["extents"][0]["pack"] for cell in first_block}) <= 2


def test_globs_and_single_files_select_their_paths(tmp_path):
    source = make_tree(tmp_path / "s", dict.fromkeys(["a/1.png", "a/.2.png", "a/3.txt", "b/c/4.png", "[5].png"], b"x"))
    (source / "a/broken").symlink_to("nowhere")
    assert sorted(read_file_contents(import_and_open(f"{source}/*/*.png", "one"))) == ["a/1.png"]
    assert sorted(read_file_contents(import_and_open(f"{source}/b*", "two"))) == ["b/c/4.png"]
    assert sorted(read_file_contents(import_and_open([source / "[5].png", source / "a/3.txt"], "three"))) == [
        "3.txt",
        "[5].png",
    ]
    for missing in ("nothing", "*.jpg", "nothing/*"):
        with pytest.raises(NotFound, match="nothing at"):
            mldpfs.import_data(source / missing, "four")


def test_several_directories_make_one_tree(tmp_path):
    one = make_tree(tmp_path / "one", {"a/1": b"1", "b": None, "c": None})
    two = make_tree(tmp_path / "two", {"b/2": b"2", "c": None})
    dataset = import_and_open([one, two], "tree")
    assert read_file_contents(dataset) == {"a/1": b"1", "b/2": b"2"}
    assert dataset.pinned.table.read_side_table("tree")["path"].to_pylist() == ["c"]
    for number, (conflicting_path, message) in enumerate(
        [("a/1", "twice: 'a/1'"), ("a", "both a file"), ("c", "both a file")]
    ):
        with pytest.raises(BadData, match=message):
            mldpfs.import_data([one, make_tree(tmp_path / str(number), {conflicting_path: b""})], "tree")


def test_append_skips_equal_files_and_rejects_different_ones(tmp_path, reads):
    source = make_tree(tmp_path / "source", {"b/1": b"1"})
    options = {"append": True, "pattern": "{label}/*"}
    mldpfs.import_data(source, "tree", **options)
    make_tree(source, {"a/2": b"2"})
    reads.clear()
    dataset = import_and_open(source, "tree", **options)
    assert read_file_contents(dataset) == {"b/1": b"1", "a/2": b"2"}
    assert dataset.classes("label") == ["b", "a"]
    assert mldpfs.import_data(source, "tree", **options) == dataset.ref
    assert reads == [f"{source}/a/2"]
    assert mldpfs.import_data(make_tree(tmp_path / "copy", {"a/2": b"2"}), "tree", **options) == dataset.ref
    with pytest.raises(BadData, match="other contents .* 'a/2'"):
        mldpfs.import_data(make_tree(tmp_path / "copy", {"a/2": b"3"}), "tree", **options)
    with pytest.raises(BadData, match="same `pattern=`"):
        mldpfs.import_data(source, "tree", append=True)


def test_append_keeps_modes_and_one_tree(tmp_path):
    one, two = (
        make_tree(tmp_path / "one", {"run": b"", "d": None}),
        make_tree(tmp_path / "two", {"d/f": b"", "e": None}),
    )
    (one / "run").chmod(0o755)
    mldpfs.import_data(one, "tree")
    ref = mldpfs.import_data(two, "tree", append=True)
    assert mldpfs.import_data(one, "tree", append=True) == mldpfs.import_data(two, "tree", append=True) == ref
    mldpfs.export(ref, tmp_path / "out")
    assert read_tree(tmp_path / "out") == read_tree(one) | read_tree(two)
    with pytest.raises(BadData, match="'run' would be both"):
        mldpfs.import_data(make_tree(tmp_path / "three", {"run/x": b""}), "tree", append=True)


def test_links_within_the_sources_are_followed(tmp_path):
    one, two = make_tree(tmp_path / "one", {"d/f": b"1"}), make_tree(tmp_path / "two", {"g": b"2"})
    for name, target in {"file": "d/f", "directory": "d", "other": two / "g"}.items():
        (one / name).symlink_to(target)
    (tmp_path / "alias").symlink_to(one)
    actual = read_file_contents(import_and_open([tmp_path / "alias", two], "tree"))
    assert actual == {"d/f": b"1", "file": b"1", "directory/f": b"1", "other": b"2", "g": b"2"}


@pytest.mark.parametrize("target", ["../source-secrets/key", "../source-secrets"])
def test_external_symlink_requires_follow_links(tmp_path, target):
    make_tree(tmp_path, {"source-secrets/key": b"secret", "source": None})
    (tmp_path / "source/link").symlink_to(target)
    with pytest.raises(BadData, match="source/link .* `follow_links=True`"):
        mldpfs.import_data(tmp_path / "source", "tree")
    assert list(read_file_contents(import_and_open(tmp_path / "source", "tree", follow_links=True)).values()) == [
        b"secret"
    ]


@pytest.mark.parametrize(
    ("links", "message"),
    [
        ({"a/x": "nowhere"}, "a/x is a broken"),
        ({"a/x": "x"}, "a/x is a circular"),
        ({"a/x": ".."}, "a/x is a circular"),
        ({"a/x": "../b", "b/y": "../a"}, "is a circular"),
    ],
)
def test_broken_and_circular_symlinks_are_rejected(tmp_path, links, message):
    source = make_tree(tmp_path / "source", {"a": None, "b": None})
    for name, target in links.items():
        (source / name).symlink_to(target)
    with pytest.raises(BadData, match=message):
        mldpfs.import_data(source, "tree", follow_links=True)


def test_sockets_and_pipes_are_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(make_tree(tmp_path, {"one": None, "two": None}))
    os.mkfifo("one/pipe")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("two/socket")
    for source in ("one", "two", "one/pipe"):
        with pytest.raises(BadData, match="is a socket, pipe or device"):
            mldpfs.import_data(source, "tree")


def test_store_and_cache_inside_the_source_are_excluded(tmp_path):
    source = make_tree(tmp_path / "source", {"a": b"1", "store2/b": b"2"})
    (source / "shortcut").symlink_to("store/logs")
    (source / "store/logs").mkdir(parents=True)
    refs = {mldpfs.import_data(source, source / "store/tree", cache_dir=source / "cache") for _ in range(2)}
    assert [read_file_contents(mldpfs.open(ref)) for ref in refs] == [{"a": b"1", "store2/b": b"2"}]
    with pytest.raises(InvalidArgument, match="is the store"):
        mldpfs.import_data(source / "store", source / "store/tree")


@pytest.mark.parametrize("size", [100, 50_000])
def test_file_that_changes_while_it_is_read_is_not_published(tmp_path, monkeypatch, size):
    source, read = make_tree(tmp_path / "source", {"f": b"o" * size}), ExternalFileReader.read_into
    before = (source / "f").stat()

    def rewrite_before_last_chunk(self, file, start, into):
        if start + len(into) == size:
            Path(file.url).write_bytes(b"n" * size)
            os.utime(file.url, ns=(before.st_atime_ns, before.st_mtime_ns))
        return read(self, file, start, into)

    monkeypatch.setattr(ExternalFileReader, "read_into", rewrite_before_last_chunk)
    with pytest.raises(SourceChanged, match="source/f has changed"):
        mldpfs.import_data(source, "tree", block_size=10_000)
    with pytest.raises(NotFound):
        mldpfs.open("tree")


def test_file_that_is_rewritten_all_the_time_is_never_torn(tmp_path):
    source, stop = make_tree(tmp_path / "source", {"f": bytes(400_000)}), threading.Event()

    def rewrite():
        with open(source / "f", "r+b", buffering=0) as file:
            while not stop.wait(0.001):
                os.pwrite(file.fileno(), random.randbytes(1) * 400_000, 0)

    writer = threading.Thread(target=rewrite)
    writer.start()
    try:
        for _ in range(5):
            with suppress(SourceChanged):
                assert len(set(import_and_open(source, "tree", block_size=10_000).get("f")["data"])) == 1
    finally:
        stop.set()
        writer.join()
    assert len(set(import_and_open(source, "tree", block_size=10_000).get("f")["data"])) == 1


def test_bytes_of_an_erased_file_are_not_stored_again(tmp_path, reads):
    source = make_tree(tmp_path / "source", {"keep": b"1", "private": b"2"})
    mldpfs.import_data(source, "tree")
    mldpfs.erase("tree", ["private"])
    reads.clear()
    assert read_file_contents(import_and_open(source, "tree")) == {"keep": b"1"}
    assert f"{source}/private" not in reads

"""The paths that an import skips."""

import json
import shutil
import uuid

import fsspec
import pyarrow as pa
import pyarrow.feather
import pytest

import mldpfs
from mldpfs.errors import InvalidArgument, NotFound
from tests.formats.helpers import run_cli
from tests.support.trees import make_tree

INCLUDED = ["train/cat/1.jpg", "train/cat/.zarray", "train/.old/2.jpg"]
SKIPPED = [
    ".git/config",
    ".git/objects/1",
    ".env",
    "__MACOSX/train/1.jpg",
    "train/.ipynb_checkpoints/1.jpg",
    "train/cat/.DS_Store",
    "train/cat/._1.jpg",
    "train/cat/Thumbs.db",
]


def import_paths(source, **options):
    return sorted(mldpfs.open(mldpfs.import_data(source, "tree", **options)).to_arrow(["path"])["path"].to_pylist())


@pytest.fixture(params=["local", "remote", "zip"])
def source(request, tmp_path):
    files = dict.fromkeys(INCLUDED + SKIPPED, b"x")
    directory = make_tree(tmp_path / "source", files)
    if request.param == "zip":
        return f"zip://::{shutil.make_archive(tmp_path / 'a', 'zip', directory)}"
    if request.param == "remote":
        url = f"memory://{uuid.uuid4().hex}"
        fsspec.filesystem("memory").pipe({f"{url}/{path}": data for path, data in files.items()})
        return url
    return directory


def test_tool_files_are_skipped_and_counted(source, caplog):
    assert import_paths(source) == sorted(INCLUDED)
    assert "skipped 7 " in caplog.text
    assert import_paths(source, include_hidden=True) == sorted(INCLUDED + SKIPPED)


def test_pattern_matches_hidden_names_only_literally(source):
    assert import_paths(source, pattern="{split}/{label}/*") == import_paths(source, pattern="**") == INCLUDED[:1]
    assert import_paths(source, pattern="{split}/.old/*") == ["train/.old/2.jpg"]
    assert import_paths(source, pattern="**/.z*") == ["train/cat/.zarray"]
    assert len(import_paths(source, pattern="train/{label}/*.jpg", include_hidden=True)) == 4


def test_exclude_matches_names_paths_and_directories(source):
    assert import_paths(source, exclude="*.jpg") == ["train/cat/.zarray"]
    assert import_paths(source, exclude=["cat/", "2.jpg/"]) == ["train/.old/2.jpg"]
    assert import_paths(source, exclude=["train/**/1.*", "/cat", "*zarray"]) == ["train/.old/2.jpg"]
    with pytest.raises(NotFound, match="`exclude=`"):
        import_paths(source, exclude="train")


def test_command_line_options_apply_to_links_and_tables(tmp_path):
    source = make_tree(tmp_path / "source", {"a.csv": b"n\n1\n", "b.csv": b"n\n2\n", ".c.csv": b"n\n3\n", ".env": b""})
    table_ref = run_cli("import", source, "t", "--format", "csv", "--exclude", "b.*", "--include-hidden")
    assert mldpfs.open(table_ref).to_arrow()["n"].to_pylist() == [3, 1]
    assert import_paths(source, link=True, exclude="b.*") == [".c.csv", "a.csv"]
    with pytest.raises(InvalidArgument, match="exclude"):
        import_paths(source, exclude="")


def test_globs_and_shell_expansions_skip_tool_files(tmp_path):
    source = make_tree(tmp_path / "source", {"a.jpg": b"", "Thumbs.db": b"", "z/.zarray": b"", "z/.env": b""})
    assert import_paths(f"{source}/*") == ["a.jpg", "z/.zarray"]
    assert import_paths([source / "a.jpg", source / "Thumbs.db"]) == ["a.jpg"]
    assert import_paths(source / "Thumbs.db") == ["Thumbs.db"]


def test_skipped_directory_is_not_walked(tmp_path):
    source = make_tree(tmp_path / "source", {"a": b"", ".git": None, "venv": None})
    (source / ".git/broken").symlink_to("missing")
    (source / "venv/python").symlink_to(tmp_path)
    assert import_paths(source, exclude="venv") == ["a"]


@pytest.mark.parametrize("files", [{}, {"a/b": None}, {".DS_Store": b"x"}])
def test_directory_without_files_publishes_nothing(tmp_path, files):
    ref = mldpfs.import_data(make_tree(tmp_path / "full", {"a": b"1"}), "tree")
    with pytest.raises(NotFound, match="empty"):
        mldpfs.import_data(make_tree(tmp_path / "source", files), "tree")
    assert mldpfs.open("tree").ref.version == ref.version


def test_saved_dataset_gives_only_the_files_in_its_state(tmp_path):
    source = make_tree(tmp_path / "saved", {})
    names = ["data-00000-of-00001", "data-00001-of-00002", "cache-custom", "cache-0123456789abcdef"]
    for index, name in enumerate(names):
        pyarrow.feather.write_feather(pa.table({"n": [index]}), source / f"{name}.arrow")

    def import_values(sources):
        return sorted(mldpfs.open(mldpfs.import_data(sources, "t", format="arrow")).to_arrow()["n"].to_pylist())

    assert import_values(source) == [0, 1, 2]
    (source / "state.json").write_text(json.dumps({"_data_files": [{"filename": f"{names[0]}.arrow"}]}))
    for sources in (source, f"{source}/*.arrow", list(source.glob("*.arrow"))):
        assert import_values(sources) == [0]

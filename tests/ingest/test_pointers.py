"""Git LFS pointers in a dataset of files."""

import mldpfs
from tests.support.trees import make_tree, read_file_contents

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def test_pointers_are_stored_with_one_warning_that_counts_them(tmp_path, caplog):
    files = {f"{index}.jpg": POINTER for index in range(40)} | {"empty": b"", "notes": b"# " + POINTER}
    ref = mldpfs.import_data(make_tree(tmp_path / "source", files), "files", block_size=2000)
    assert read_file_contents(mldpfs.open(ref)) == files
    (message,) = caplog.messages
    assert message.startswith("40 file(s) are Git LFS pointers") and message.count(".jpg") == 3


def test_other_files_cause_no_warning(tmp_path, caplog):
    mldpfs.import_data(make_tree(tmp_path / "source", {"a": POINTER[:10], "b": POINTER[10:]}), "files", sort_by="path")
    assert not caplog.messages

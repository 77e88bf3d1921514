"""Helpers that create and read directory trees as dicts, and run the command line in this process."""

import os
import stat

from click.testing import CliRunner

from mldpfs.cli import main


def make_tree(root, files):
    """`files` maps a path to its bytes, or to None for an empty directory."""
    root.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            (root / path).mkdir()
        else:
            (root / path).write_bytes(content)
    return root


def read_tree(root):
    """Return each file's bytes and executable bit, and None for each directory, by relative path."""
    return {
        os.path.relpath(path, root): None
        if path.is_dir()
        else (path.read_bytes(), bool(path.stat().st_mode & stat.S_IXUSR))
        for path in root.rglob("*")
    }


def read_file_contents(dataset):
    """Return the bytes of each file of a dataset of files, by path."""
    rows = dataset.to_arrow(["path", "data"])
    return dict(zip(rows["path"].to_pylist(), rows["data"].to_pylist()))


def run_cli(*arguments, status=0):
    """Run `mldpfs` with `arguments`, assert its exit status, and return click's result."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result

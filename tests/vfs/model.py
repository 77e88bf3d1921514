"""Random directories, and helpers that compare a file tree with them."""

import os
import random
import stat

import mldpfs
from mldpfs.vfs.nodes import ROOT_INODE
from mldpfs.vfs.tree import FileTree

# Around "/" in sort order, prefixes of one another, and not UTF-8.
NAMES = [b"a", b"a.b", b"a b", b"a0", b"a-", b"ab", b"\n", b"\xff\xfe", "é".encode(), "\U0010ff80".encode(), b"x" * 255]
CHUNK_BYTES = 128 << 10
FILE_SIZES = [0, 1, 100, 4096, 5000, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES + 5]


def add_random_files(root, seed, count=150, sizes=(0, 1, 30, 700), empty_directories=True):
    """Add random files and directories to `root`, and return it."""
    rng = random.Random(seed)
    root.mkdir(exist_ok=True)
    directories = [os.fsencode(root)]
    for index in range(count):
        name = rng.choice(NAMES) if rng.random() < 0.6 else b"%d-%d" % (seed, index)
        path = os.path.join(rng.choice(directories[:12]), name)
        if os.path.lexists(path):
            continue
        if rng.random() < 0.15:
            os.mkdir(path)
            directories.insert(rng.randrange(len(directories) + 1), path)
            if empty_directories:
                continue
            path = os.path.join(path, b"first")
        with open(path, "wb") as file:
            file.write(rng.randbytes(rng.choice(sizes)))
        os.chmod(path, rng.choice([0o644, 0o644, 0o755]))
    return root


def write_files(root, count, size, directory_count=1):
    """Write incompressible files and return their paths relative to `root`."""
    rng = random.Random(size)
    paths = [f"class{index % directory_count}/{index:06}.bin" for index in range(count)]
    for directory in range(directory_count):
        (root / f"class{directory}").mkdir(parents=True)
    for path in paths:
        (root / path).write_bytes(rng.randbytes(size))
    return paths


def read_directory_snapshot(root):
    """Return {relative path: (mode, contents)}. The contents of a directory are None."""
    entries, encoded_root = {}, os.fsencode(root)
    for directory, subdirectories, files in os.walk(encoded_root, onerror=_raise_error):
        entries |= {
            os.path.relpath(os.path.join(directory, name), encoded_root): (stat.S_IFDIR | 0o755, None)
            for name in subdirectories
        }
        for path in (os.path.join(directory, name) for name in files):
            with open(path, "rb") as file:
                entries[os.path.relpath(path, encoded_root)] = os.stat(path).st_mode, file.read()
    return entries


def _raise_error(error):
    raise error


def open_tree(ref, where=None, split=None, **settings):
    return FileTree(mldpfs.open(ref, **settings).pinned, where, split)


def walk_tree(tree, directory=ROOT_INODE, prefix=b""):
    """Yield each path with its parent's inode number and its node."""
    for name, _, node in tree.list(directory):
        yield prefix + name, directory, node
        if stat.S_ISDIR(node[1]):
            yield from walk_tree(tree, node[0], prefix + name + b"/")


def read_tree_file(tree, path):
    inode, _, size = tree.find(os.fsencode(path))
    return tree.read(inode, 0, size + 1).tobytes()


def read_tree_snapshot(tree):
    entries = [(path, node[1]) for path, _, node in walk_tree(tree)]
    assert len(entries) == len(dict(entries))
    return {path: (mode, None if stat.S_ISDIR(mode) else read_tree_file(tree, path)) for path, mode in entries}

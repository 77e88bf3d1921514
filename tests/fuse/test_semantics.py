"""A real mount against a local directory."""

import errno
import mmap
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from mldpfs.api.mount import mounts
from tests.vfs.model import FILE_SIZES, add_random_files, read_directory_snapshot, write_files


def test_mount_equals_its_source(tmp_path, store, publish, mount):
    source = add_random_files(tmp_path / "source", 5, 200, [*FILE_SIZES[:5] * 4, *FILE_SIZES, 2_500_000])
    mount_point = mount(publish(source, block_size=600_000), "a dir, with \\odd\tcharacters")
    files = {
        os.path.join(os.fsencode(mount_point), path): data
        for path, (_, data) in read_directory_snapshot(source).items()
        if data
    }

    def read_at_random(seed):
        rng = random.Random(seed)
        for path, data in rng.choices(list(files.items()), k=40):
            offset, size = rng.randrange(len(data) + 10), rng.choice([1, 5000, 300_000])
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
                actual = os.pread(file.fileno(), size, offset) if seed % 2 else mapped[offset : offset + size]
                assert actual == data[offset : offset + size]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read_at_random, range(8)))
    subprocess.run(["diff", "-r", source, mount_point], check=True)
    assert read_directory_snapshot(mount_point) == read_directory_snapshot(source)
    assert mounts(mount_point)[0]["errors"] == 0


def test_long_listing_is_complete_and_reads_no_data(tmp_path, s3_store, publish, mount):
    names = write_files(tmp_path / "source", 6000, 1000)
    mount_point = mount(publish(tmp_path / "source", f"{s3_store}/data", block_size="400kB"))
    with os.scandir(mount_point / "class0") as first, os.scandir(mount_point / "class0") as second:
        pairs = [(one.name, other.name, one.stat().st_size) for one, other in zip(first, second, strict=True)]
    assert pairs == [(name[7:], name[7:], 1000) for name in names]
    assert os.listdir(mount_point / "class0") == [name[7:] for name in names]  # now from the kernel's copy
    assert mounts(mount_point)[0]["store_bytes"] < 100_000


def test_inode_numbers_and_times_are_stable(tmp_path, publish, mount):
    source = add_random_files(tmp_path / "source", 6, 60)
    first = publish(source)
    (source / "new").write_text("new")
    one, again, newer = mount(first, "one"), mount(first, "again"), mount(publish(source), "newer")
    paths = [os.fsdecode(path) for path in read_directory_snapshot(one)]

    def stat_paths(root, paths):
        stats = {path: os.stat(root / path) for path in paths}
        return {path: (info.st_ino, info.st_mtime_ns, info.st_ctime_ns, info.st_uid) for path, info in stats.items()}

    assert stat_paths(one, paths) == stat_paths(again, reversed(paths))  # one was listed, and the other never
    assert len({info[0] for info in stat_paths(one, [".", *paths]).values()}) == len(paths) + 1
    assert all(entry.inode() == entry.stat().st_ino for entry in os.scandir(one))
    assert min(info[1] for info in stat_paths(newer, paths).values()) >= os.stat(one).st_mtime_ns + 10**9
    totals = os.statvfs(one)
    assert totals.f_files == sum(data is not None for _, data in read_directory_snapshot(one).values())
    assert (totals.f_bavail, totals.f_flag & os.ST_RDONLY) == (0, os.ST_RDONLY)
    assert totals.f_blocks > 0


def test_writes_and_invalid_paths_give_posix_errors(tmp_path, publish, mount):
    (name,) = write_files(tmp_path / "source", 1, 10)
    mount_point = mount(publish(tmp_path / "source"))
    file, new = mount_point / name, mount_point / "new"
    write_attempts = [
        *(lambda mode=mode: open(file, mode) for mode in ("w", "a", "r+")),  # noqa: SIM115
        *(new.touch, new.mkdir, file.unlink, file.parent.rmdir),
        lambda: file.rename(new),
        lambda: file.chmod(0o600),
        lambda: os.chown(file, os.getuid(), -1),
        lambda: os.utime(file),
        lambda: os.truncate(file, 0),
        lambda: os.link(file, new),
        lambda: new.symlink_to(file),
        lambda: os.mkfifo(new),
        lambda: os.setxattr(file, "user.note", b""),
    ]
    invalid_lookups = {
        errno.ENOENT: new.stat,
        errno.ENOTDIR: (file / "below").stat,
        errno.EISDIR: file.parent.read_bytes,
    }
    for error_number, attempt in [*((errno.EROFS, info) for info in write_attempts), *invalid_lookups.items()]:
        with pytest.raises(OSError, match=os.strerror(error_number)):
            attempt()
    assert os.listdir(mount_point) == ["class0"]
    assert os.listdir(mount_point / ".mldpfs") == ["version.json", "rows"]
    assert [os.access(file, mode) for mode in (os.R_OK, os.W_OK, os.X_OK)] == [True, False, False]


def test_program_runs_from_a_mount(tmp_path, publish, mount):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/run").write_text("#!/bin/sh\necho ran\n")
    (tmp_path / "source/run").chmod(0o755)
    assert subprocess.check_output([mount(publish(tmp_path / "source")) / "run"]) == b"ran\n"

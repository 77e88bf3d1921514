"""Directories on filesystems that lack a system call, simulated as link(2), rename(2) and flock(2) describe them."""

import errno
import fcntl
import os

import numpy as np
import pytest

import mldpfs
from mldpfs.cache.disk import DiskCache, derive_cache_key
from mldpfs.errors import InvalidArgument
from mldpfs.fuse.mount_state import MountState
from mldpfs.runtime.file_locks import LocksUnsupported
from mldpfs.store.factory import open_store


def fail_with(error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


@pytest.fixture
def nfs_locks(monkeypatch):
    real_flock = fcntl.flock

    def flock(file, operation):
        access_mode = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
        if (operation & ~fcntl.LOCK_NB, access_mode) in ((fcntl.LOCK_EX, os.O_RDONLY), (fcntl.LOCK_SH, os.O_WRONLY)):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        real_flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)


def test_drafts_publish_on_nfs(nfs_locks):
    mldpfs.write({"id": [1]}, "t", key="id")
    with mldpfs.draft("t") as draft:
        draft.put({"id": 2})
    assert mldpfs.open(mldpfs.publish("t")).to_arrow()["id"].to_pylist() == [1, 2]


def test_cache_evicts_on_nfs(nfs_locks):
    cache = DiskCache(size="1MB")
    for index in range(10):
        cache.get_or_create(derive_cache_key(index), lambda: np.zeros(300_000, np.uint8))
    assert derive_cache_key(9) in cache and derive_cache_key(0) not in cache


def test_mount_state_counts_users_on_nfs(nfs_locks):
    state = MountState("/mnt/data")
    with state.lock():
        first, second = state.register_user(), state.register_user()
    for user, expected in ((first, False), (second, True)):
        with state.release_user(user) as is_last:
            assert is_last is expected


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_a_filesystem_without_flock_is_named(monkeypatch, caplog, error_number):
    mldpfs.write({"id": [1]}, "t", key="id")
    monkeypatch.setattr(fcntl, "flock", fail_with(error_number))
    with pytest.raises(LocksUnsupported, match="does not support flock.*MLDPFS_DRAFTS"), mldpfs.draft("t") as draft:
        draft.put({"id": 2})
    with pytest.raises(LocksUnsupported, match="XDG_STATE_HOME"):
        MountState("/mnt/data").register_user()
    caplog.clear()
    assert DiskCache().get_or_create(derive_cache_key(0), lambda: np.ones(3, np.uint8)).tolist() == [1, 1, 1]
    assert "does not support flock" in caplog.text


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_store_without_hard_links_needs_a_single_writer(monkeypatch, error_number):
    monkeypatch.setattr(os, "link", fail_with(error_number))
    with pytest.raises(InvalidArgument, match="without hard links.*single_writer=True"):
        mldpfs.write({"id": [1]}, "t")
    assert open_store().list_directory("logs") == open_store().list_directory("gc/claims") == []
    mldpfs.write({"id": [1]}, "t", single_writer=True)
    mldpfs.write({"id": [2]}, "t", single_writer=True, append=True)
    assert mldpfs.open("t").to_arrow()["id"].to_pylist() == [1, 2]
    assert not open_store().put_if_absent("logs/t/0000000001", b"other")


def test_a_store_without_rename_is_named(monkeypatch):
    monkeypatch.setattr(os, "link", fail_with(errno.EPERM))
    monkeypatch.setattr(os, "replace", fail_with(errno.ENOSYS))
    with pytest.raises(InvalidArgument, match="cannot rename files"):
        mldpfs.write({"id": [1]}, "t", single_writer=True)

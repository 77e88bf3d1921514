"""A store in a directory of a local or network filesystem."""

import errno
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from mldpfs.arrow.arrays import Bytes, BytesLike, as_bytes
from mldpfs.errors import AccessDenied, InvalidArgument
from mldpfs.runtime.environment import read_variable
from mldpfs.store.base import DirectoryEntry, Store

_NETWORK_FILESYSTEM = re.compile(r"nfs4?|cifs|smb3|lustre|gpfs|ceph|beegfs|wekafs|9p|virtiofs|fuse\..*")
_NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)  # of link(2) on exFAT and bucket mounts


class LocalStore(Store):
    """Writes each file under a temporary name and then renames or links it, so readers never see a partial file."""

    creates_atomically = True

    def __init__(self, root: str) -> None:
        self.url = root

    def read(self, path: str, start: int, stop: int) -> Bytes:
        with self._translate_errors(), open(f"{self.url}/{path}", "rb") as file:
            file.seek(start)
            # `read(n)` allocates n bytes even if the file is shorter.
            return as_bytes(file.read(max(min(stop, os.fstat(file.fileno()).st_size) - start, 0)))

    def get_size(self, path: str) -> int | None:
        with suppress(FileNotFoundError), self._translate_errors():
            return os.stat(f"{self.url}/{path}").st_size
        return None

    def list_directory(self, path: str) -> list[DirectoryEntry]:
        listing = []
        with suppress(FileNotFoundError), self._translate_errors(), os.scandir(f"{self.url}/{path}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    listing.append(DirectoryEntry(entry.name, entry.stat().st_size, entry.is_dir()))
        return listing

    def put(self, path: str, data: BytesLike) -> None:
        with self._write_temporary_file(path, data) as (temporary_path, target_path):
            self._rename_file(temporary_path, target_path)

    def put_if_absent(self, path: str, data: bytes) -> bool:
        with self._write_temporary_file(path, data) as (temporary_path, target_path):
            try:
                os.link(temporary_path, target_path)
            except FileExistsError:
                pass
            except OSError as error:
                if error.errno not in _NO_HARD_LINK_ERRNOS:
                    raise
                self.creates_atomically = False  # publishing now requires single_writer
                if not target_path.exists():
                    self._rename_file(temporary_path, target_path)
            return target_path.read_bytes() == data  # NFS can report EEXIST for a link that it made

    def delete(self, path: str) -> None:
        with self._translate_errors():
            Path(self.url, path).unlink(missing_ok=True)

    def get_local_path(self, path: str) -> str | None:
        return f"{self.url}/{path}" if self._is_mappable else None

    def _rename_file(self, temporary_path: Path, target_path: Path) -> None:
        """Rename a file over `target_path`. Raise InvalidArgument if the filesystem has no rename."""
        try:
            os.replace(temporary_path, target_path)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            raise InvalidArgument(
                f"{self.url} is on a filesystem that cannot rename files ({error.strerror}): "
                "if it is a mounted bucket, use the bucket's URL as the store"
            ) from error

    @cached_property
    def _is_mappable(self) -> bool:
        """Whether readers memory-map the store's objects. On a network filesystem they cache them instead."""
        if read_variable("MLDPFS_CACHE_LOCAL") not in ("", "0"):
            return False
        with suppress(FileNotFoundError):
            device = os.stat(self.url).st_dev
            for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
                if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                    return not _NETWORK_FILESYSTEM.fullmatch(line.partition(" - ")[2].split()[0])
        return True

    @contextmanager
    def _write_temporary_file(self, path: str, data: BytesLike) -> Iterator[tuple[Path, Path]]:
        """Write `data` to a temporary file and fsync it. Yield its path and the target path.

        The caller renames or links the file. On exit, this removes the temporary name and syncs the directory.
        """
        temporary_path, target_path = Path(self.url, "tmp", uuid.uuid4().hex), Path(self.url, path)
        with self._translate_errors():
            _make_directory(temporary_path.parent)
            _make_directory(target_path.parent)
            try:
                with temporary_path.open("xb") as file:
                    file.write(memoryview(data))  # type: ignore[arg-type]
                    file.flush()
                    os.fsync(file)
                yield temporary_path, target_path
            finally:
                temporary_path.unlink(missing_ok=True)
            _sync_directory(target_path.parent)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert OSErrors that indicate a misconfigured store to mldpfs errors."""
        try:
            yield
        except PermissionError as error:
            raise AccessDenied(f"{error}: check your permissions on the store {self.url}") from error
        except (NotADirectoryError, FileExistsError) as error:
            raise InvalidArgument(f"{self.url} cannot be a store, because it is not a directory") from error


def _make_directory(path: Path) -> None:
    """Create a directory and its missing parents durably."""
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    """Flush the directory's entries to disk."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

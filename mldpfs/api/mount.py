"""Mounting a version as a read-only directory."""

from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from mldpfs.fuse.launcher import MountRequest, start_daemon
from mldpfs.fuse.mount_control import Directory, Mount, get_mount_status, require_mount, resolve_mount_path
from mldpfs.fuse.mount_state import MountState
from mldpfs.fuse.mount_table import detach_mount, list_mounts
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.versions.settings_keywords import SettingsKeywords


def mount(
    ref: RefLike,
    directory: Directory,
    *,
    split: str | None = None,
    where: str | None = None,
    prefetch: bool = False,
    allow_other: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Mount:
    """Mount a version as a read-only directory, and return when it is ready.

    Any number of processes may make the same call at once. Outside a `with` block, the mount stays until `unmount`.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        directory: An empty directory. It is created if it does not exist.
        split: A split name, which selects the rows of that split.
        where: A SQL condition on one row, which selects the rows.
        prefetch: Fill the cache in the background.
        allow_other: Let other users of this machine read the mount.
        **settings: See `SettingsKeywords`.

    Returns:
        The mount, which is path-like and a context manager.

    Raises:
        MountError: The directory cannot be mounted.
        NotFound: No version matches the reference.
        NotPermitted: The version was purged, or its terms forbid the access.
    """
    from mldpfs.versions.settings import Settings  # slow to import, and the command line does not need it

    Settings(**settings)  # rejects unknown keywords before the daemon starts
    request = MountRequest(
        str(Ref.parse(ref)), resolve_mount_path(directory), dict(settings), split, where, prefetch, allow_other
    )
    usage_lock = MountState(request.directory).register_user()
    try:
        return Mount(Ref.parse(start_daemon(request)), Path(request.directory), usage_lock)
    except BaseException:
        usage_lock.close()
        raise


def unmount(directory: Directory, *, lazy: bool = False) -> None:
    """Unmount a directory.

    Args:
        directory: The mount point.
        lazy: Detach the mount even if it is in use. Open files stay readable until they are closed.

    Raises:
        MountError: `directory` is not an mldpfs mount, or is in use.
    """
    path = resolve_mount_path(directory)
    with MountState(path).lock():
        detach_mount(path, lazy=require_mount(path).is_dead() or lazy)


def mounts(directory: Directory | None = None) -> list[dict[str, Any]]:
    """Report the state and counters of the mounts on this machine.

    Args:
        directory: Report only this mount point.

    Returns:
        A dict for each mount, with `directory`, `ref`, `state` and its counters.

    Raises:
        MountError: `directory` is not an mldpfs mount.
    """
    return [
        get_mount_status(mounted)
        for mounted in (list_mounts() if directory is None else [require_mount(resolve_mount_path(directory))])
    ]

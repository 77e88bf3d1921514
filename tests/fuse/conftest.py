import pytest

import mldpfs
from mldpfs.fuse.mount_table import detach_mount, list_mounts


@pytest.fixture(autouse=True)
def _unmount_after_test(fuse, tmp_path):
    yield
    for entry in list_mounts():
        if entry.directory.startswith(f"{tmp_path}/"):
            detach_mount(entry.directory, lazy=True)


@pytest.fixture
def publish(tmp_path):
    """Return a function that imports a directory without filling the readers' cache."""
    return lambda source, ref="data", **options: mldpfs.import_data(
        source, ref, cache_dir=tmp_path / "publisher", **options
    )


@pytest.fixture
def mount(tmp_path):
    return lambda ref, name="mount", **options: mldpfs.mount(ref, tmp_path / name, **options).path

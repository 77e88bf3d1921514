"""Fixtures for the fault tests."""

import shutil

import pytest

from tests.conftest import set_directory_variables
from tests.faults.forging import run_all_readers
from tests.faults.sample_store import publish_sample_store


@pytest.fixture(scope="session")
def _sample_store_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("world")
    with pytest.MonkeyPatch.context() as patch:
        set_directory_variables(patch, directory)
        publish_sample_store(directory)
        for name in ("files", "study"):  # this also imports every module that forked readers need
            assert run_all_readers(name, directory) == {}
    return directory / "store"


@pytest.fixture
def sample_store(_sample_store_template, isolation):
    """Fill the default store with a copy of what `publish_sample_store` publishes."""
    return shutil.copytree(_sample_store_template, isolation / "store")

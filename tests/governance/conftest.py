"""drafts: runs a test with SQLite, and with PostgreSQL."""

import pytest
from click.testing import CliRunner

from mldpfs.cli import main


@pytest.fixture(params=["sqlite", "postgres"])
def drafts(request, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("MLDPFS_DRAFTS", request.getfixturevalue("postgres").url)
    return request.param


@pytest.fixture
def cli():
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run

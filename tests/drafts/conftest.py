"""The draft tests use the same database and command-line fixtures as the governance tests."""

from tests.governance.conftest import cli, drafts

__all__ = ["cli", "drafts"]

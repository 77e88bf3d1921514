"""The keys of a directory entry in the server's responses."""

from mldpfs.store.base import DirectoryEntry


def test_directory_entry_keys_are_stable():
    document = {"name": "0000000001", "size": 7, "is_directory": False}
    assert DirectoryEntry("0000000001", 7, False).to_dict() == document
    assert DirectoryEntry.from_dict(document | {"added_by_a_newer_server": 1}) == DirectoryEntry("0000000001", 7, False)

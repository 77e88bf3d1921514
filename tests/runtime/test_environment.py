from mldpfs.runtime.environment import read_list_variable, read_variable


def test_empty_override_takes_precedence_over_variable(monkeypatch):
    assert read_variable("MLDPFS_PURPOSE") == ""
    monkeypatch.setenv("MLDPFS_PURPOSE", "research")
    assert [read_variable("MLDPFS_PURPOSE", override) for override in (None, "", "ads")] == ["research", "", "ads"]


def test_list_variable_splits_only_strings(monkeypatch):
    monkeypatch.setenv("MLDPFS_ALLOW_LINKS", "a, b c")
    assert read_list_variable("MLDPFS_ALLOW_LINKS") == ["a", "b", "c"]
    assert read_list_variable("MLDPFS_ALLOW_LINKS", ["a b"]) == ["a b"]

"""Command names and `--json` keys are public, so renaming Python code must not change them."""

import json

import pytest
from click.testing import CliRunner

import mldpfs
from mldpfs.cli import main

COMMAND_NAMES = """
    add-column annotate archive audit bench cache compact delete describe diff doctor drop-column erase export gc head
    import index kfp lineage log ls mount package prefetch publish purge query resolve restore search serve show split
    status terms tokenize trace unmount upsert verify
"""
VERSION_KEYS = "ref version status role kind rows size time author message parent sources inputs pins"
JSON_KEYS = {
    "audit pets": "time author action name version rows",
    "cache info": "directory entries bytes limit",
    "diff pets@1.0.0 pets": "old new key added_columns removed_columns retyped_columns added removed changed counts",
    "doctor": "check status detail remedy",
    "erase pets --key 1 --yes": "purged absent_keys out_of_reach successors draft_rows freed_bytes",
    "gc": "objects bytes kept_objects kept_bytes deferred_by",
    "lineage pets": "ref nodes edges",
    "log pets": VERSION_KEYS,
    "ls": f"name {VERSION_KEYS}",
    "prefetch pets": "ref objects bytes fetched_bytes",
    "resolve pets": "ref store name version",
    "search pets": "ref name version role kind rows size time author description tags columns matched",
    "show pets": f"{VERSION_KEYS} digest key blocks indexes columns terms meta advice",
    "verify pets": "ref objects links bytes problems",
}


def test_command_names():
    assert sorted(main.commands) == COMMAND_NAMES.split()
    assert sorted(main.commands["cache"].commands) == ["clear", "info"]


@pytest.mark.parametrize("command", JSON_KEYS)
def test_json_keys(command):
    mldpfs.write({"id": [1, 2]}, "pets", key="id")
    mldpfs.write({"id": [3]}, "pets", append=True)
    output = json.loads(CliRunner().invoke(main, [*command.split(), "--json"]).stdout)
    record = output[0] if isinstance(output, list) else output
    assert " ".join(record) == JSON_KEYS[command]

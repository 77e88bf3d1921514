"""The keys and file names that users and daemons of other releases depend on."""

import json
from pathlib import Path

from click.testing import CliRunner

import mldpfs
from mldpfs.cli import main


def test_keys_of_status_state_file_and_version_json(mount):
    mount_point = mount(mldpfs.write({"n": [1]}, "data"))
    (status,) = json.loads(CliRunner().invoke(main, ["status", str(mount_point), "--json"]).stdout)
    shared_keys = {"ref", "split", "where", "state", "pid", "since", "allow_other", "prefetch", "reads", "bytes_read"}
    shared_keys |= {"hits", "misses", "store_bytes", "shared_bytes", "errors", "last_error", "log"}
    assert status.keys() == shared_keys | {"directory"}

    log_path = Path(status["log"])
    assert json.loads(log_path.with_suffix(".json").read_text()).keys() == shared_keys | {"device", "source"}
    assert all(log_path.with_suffix(suffix).exists() for suffix in (".turn", ".users", ".holds"))

    description = json.loads((mount_point / ".mldpfs/version.json").read_text())
    assert list(description) == ["ref", "name", "version", "kind", "split", "where", "rows", "published", "columns"]
    assert description["columns"] == {"n": "int64"}

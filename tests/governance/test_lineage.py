"""Lineage, training runs and the audit trail."""

import json
import subprocess
import sys

import pytest

import mldpfs
from mldpfs.errors import InvalidArgument, NotFound


def strip_store(text):
    return "run" if text.startswith("run:") else text.rpartition("/")[2]


def get_edges(ref, **options):
    return {
        (strip_store(edge["from"]), edge["relation"], strip_store(edge["to"]))
        for edge in mldpfs.lineage(ref, **options)["edges"]
    }


@pytest.fixture
def experiment(tmp_path):
    (tmp_path / "rows.csv").write_text("id,n\n1,5\n2,6\n")
    mldpfs.import_data(tmp_path / "rows.csv", "raw", key="id")
    mldpfs.write({"id": [3], "n": [7]}, "raw", append=True)
    mldpfs.query("SELECT * FROM 'raw' WHERE n > 5", into="clean", key="id")
    mldpfs.annotate("clean:labels", {"id": [2], "label": ["x"]})
    mldpfs.package("pack", "clean", "clean:labels")
    return mldpfs.record_run("resnet", mldpfs.Stream("pack", batch_size=1), {"lr": 0.1})


def test_lineage_walks_up_and_down(experiment):
    upward = {
        ("raw@1.0.0", "previous", "raw@1.1.0"),
        ("raw@1.1.0", "input", "clean@1.0.0"),
        ("clean@1.0.0", "pin", "clean:labels@1.0.0"),
        ("clean@1.0.0", "pin", "pack@1.0.0"),
        ("clean:labels@1.0.0", "pin", "pack@1.0.0"),
    }
    assert get_edges("pack", down=False) == upward
    assert get_edges("raw@1.0.0") == get_edges("pack") == upward | {("pack@1.0.0", "run", "run")}
    assert get_edges("raw@1.0.0", depth=1) == {("raw@1.0.0", "previous", "raw@1.1.0")}
    assert get_edges("pack", up=False, depth=1) == {("pack@1.0.0", "run", "run")}
    nodes = {strip_store(node["id"]): node for node in mldpfs.lineage("clean")["nodes"]}
    assert nodes["raw@1.0.0"]["sources"][0].endswith("rows.csv")
    assert nodes["clean@1.0.0"]["query"].endswith("n > 5")
    assert (nodes["run"]["id"], nodes["run"]["details"]) == (f"run:{experiment}", {"lr": 0.1})
    assert all(node["author"] and node["time"] for node in nodes.values())


def test_lineage_outlives_a_purge_and_follows_an_erasure(experiment):
    mldpfs.erase("raw", 1)
    assert ("raw@1.1.0", "erased", "raw@1.3.0") in get_edges("raw")
    assert {node["status"] for node in mldpfs.lineage("clean", down=False)["nodes"]} == {"published", "purged"}


def test_a_run_may_span_stores_and_must_be_pinned(tmp_path):
    local_ref, other_ref = mldpfs.write({"a": [1]}, "t"), mldpfs.write({"a": [1]}, f"{tmp_path}/t")
    mldpfs.record_run("both", mldpfs.Stream(mldpfs.Mix({str(local_ref): 1, str(other_ref): 1}), batch_size=1))
    assert get_edges(local_ref) == get_edges(other_ref) == {("t@1.0.0", "run", "run")}
    with pytest.raises(InvalidArgument, match="may have moved on"):
        mldpfs.record_run("loose", "t")
    with pytest.raises(NotFound):
        mldpfs.record_run("wrong", "t@9.0.0")
    with pytest.raises(InvalidArgument, match="not a int"):
        mldpfs.record_run("wrong", 5)


def test_audit_lists_changes_reads_and_runs(store, monkeypatch):
    monkeypatch.setenv("MLDPFS_AUDIT_READS", "1")
    ref = mldpfs.write({"id": ["ann", "bo"]}, "t", key="id", message="first")
    mldpfs.terms("t", purposes="research")
    monkeypatch.setenv("MLDPFS_AUTHOR", "reader")
    subprocess.run([sys.executable, "-c", "import mldpfs; mldpfs.open('t', purpose='research')"], check=True)
    mldpfs.record_run("model", ref)
    mldpfs.erase("t", "ann", "asked")
    trail = mldpfs.audit("t")
    assert [event["action"] for event in trail] == ["publish", "terms", "read", "run", "erase", "publish", "purge"]
    assert trail[2].items() >= {"author": "reader", "purpose": "research", "version": "1.0.0"}.items()
    assert "ann" not in json.dumps([event | {"host": ""} for event in trail])
    assert [event["action"] for event in mldpfs.audit("t@1.1.0")] == ["terms", "erase", "publish"]


def test_reads_are_recorded_once_an_hour_and_never_fail_a_reader(s3_store, proxy, monkeypatch):
    monkeypatch.setenv("MLDPFS_AUDIT_READS", "1")
    ref = mldpfs.write({"a": [1]}, f"{s3_store}/t")
    for _ in range(3):
        mldpfs.open(ref)
    assert [event["action"] for event in mldpfs.audit(ref)] == ["publish", "read"]
    denial_rule = proxy.inject_error(status=403, method="PUT")
    assert mldpfs.open(ref, purpose="another").to_arrow().to_pydict() == {"a": [1]}
    assert len(mldpfs.audit(ref)) == 2
    assert denial_rule.hits


def test_lineage_and_audit_commands(experiment, cli):
    lines = cli("lineage", "clean").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["SIDE", "up", "up", "self", "down", "down", "down"]
    assert "model: resnet" in lines[-1]
    assert len(json.loads(cli("lineage", "clean", "--up", "--json").stdout)["nodes"]) == 3
    mldpfs.archive("clean:labels", "line\nbreak")
    assert cli("audit", "clean").stdout.splitlines()[-1].endswith("reason: line\\nbreak")
    assert json.loads(cli("audit", "pack", "--json").stdout)[-1]["model"] == "resnet"

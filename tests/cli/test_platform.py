"""The commands that annotate, split, package, update, compare and query."""

import json

import pyarrow as pa
import pytest
from click.testing import CliRunner

import mldpfs
from mldpfs.cli import main


def run_cli(*arguments, fails=False):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.stderr if fails else result.stdout


@pytest.fixture
def format_ref(isolation):
    mldpfs.write({"id": ["007", "8", "9"], "age": [1, 2, 3]}, "pets", key="id")
    return lambda name: f"{isolation}/store/{name}\n"


def test_annotate_split_package_and_refresh(format_ref, tmp_path):
    (labels := tmp_path / "labels.csv").write_text("name,label\n007,cat\n8,dog\n")
    assert run_cli("annotate", "pets:labels", labels, "--on", "name") == format_ref("pets:labels@1.0.0")
    assert run_cli("split", "pets:split", "train=80%", "eval=20%") == format_ref("pets:split@1.0.0")
    assert run_cli("split", "pets:split", "train=age <= 1", "eval=age = 2") == format_ref("pets:split@1.1.0")
    members = "pets@1", "pets:labels", "pets:split"
    assert run_cli("package", "study", *members, "--where", "label IS NOT NULL") == format_ref("study@1.0.0")
    labels.write_text("id,label\n9,1\n")
    run_cli("annotate", "pets:labels", labels, "--upsert", "-m", "one more")
    assert run_cli("package", "study", "--refresh") == format_ref("study@1.1.0")
    assert json.loads(run_cli("query", "SELECT id, label, split FROM study", "--json")) == [
        {"id": "007", "label": "cat", "split": "train"},
        {"id": "8", "label": "dog", "split": "eval"},
        {"id": "9", "label": "1", "split": None},
    ]


def test_update_commands_and_diff(format_ref, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("id,age\n007,5\n10,6\n")
    assert run_cli("upsert", rows, "pets") == format_ref("pets@1.1.0")
    assert run_cli("delete", "pets", "--where", "age = 2") == format_ref("pets@1.2.0")
    assert run_cli("index", "pets", "age") == format_ref("pets@1.2.1")
    assert run_cli("compact", "pets", "--sort-by", "age") == format_ref("pets@1.3.0")
    assert run_cli("add-column", "pets", "old", "age > 4") == format_ref("pets@2.0.0")
    assert (
        run_cli("diff", "pets@1.0.0", "pets") == "+ column old: bool\n+ 10\n- 8\n~ 007\n1 added, 1 removed, 1 changed\n"
    )
    assert run_cli("drop-column", "pets", "age") == format_ref("pets@3.0.0")
    diff = json.loads(run_cli("diff", "pets@1.0.0", "pets", "--json"))
    assert (diff["removed_columns"], diff["added"], diff["counts"]["changed"]) == ({"age": "int64"}, ["10"], 0)
    assert diff["old"] + "\n" == format_ref("pets@1.0.0")


def test_query_prints_a_table_or_a_reference(format_ref):
    assert run_cli("query", "SELECT id, nullif(age, 1) AS n FROM 'pets@1' LIMIT 2") == "id   n\n007  null\n8    2\n"
    assert run_cli("query", "SELECT id, age > 1 AS old FROM pets", "--into", "pets:old") == format_ref("pets:old@1.0.0")
    assert len(run_cli("query", "FROM range(5000)").splitlines()) == 1001


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_times_that_python_cannot_hold_print_as_text(flags):
    days = pa.array([0, 3_000_000], pa.date32())  # the year 10183; without pandas, nanoseconds fail alike
    mldpfs.write({"day": days[:1]}, "days", key="day")
    mldpfs.write({"day": days}, "days", key="day")
    assert "10183-09-21" in run_cli("query", "FROM days", *flags)
    assert "10183-09-21" in run_cli("diff", "days@1.0.0", "days", *flags)


def test_errors_are_short_and_name_flags(format_ref):
    assert "as in train=8" in run_cli("split", "pets:split", "train", fails=True)
    assert run_cli("query", "SELECT x FROM pets", fails=True).count("\n") == 1
    assert "add --into" in run_cli("query", "SELECT 1", "--key", "id", fails=True)

"""The KFP components, tested with kfp's compiler, local runner and protobuf messages."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import mldpfs
from mldpfs.errors import Conflict, InvalidArgument
from mldpfs.pipelines.kfp import steps as kfp_steps
from mldpfs.pipelines.kfp.definitions import components, from_artifact, to_artifact
from tests.formats.helpers import run_cli, save_file
from tests.support.needs import skip_missing

STEP_OUTPUTS = {"dataset": "system.Dataset", "summary": "system.Markdown", "metrics": "system.Metrics"}


@pytest.fixture
def kfp():
    try:
        import kfp.local
    except ImportError:
        skip_missing("kfp is not installed")
    return kfp


def run_step(directory, name, values, source=None, outputs=STEP_OUTPUTS, typed=None):
    """Run a component's own command line, and parse its output as strictly as KFP does."""
    from google.protobuf import json_format
    from kfp.pipeline_spec import pipeline_spec_pb2 as spec

    component = getattr(components("image"), name).component_spec
    assert set(component.outputs) == set(outputs) and set(values) <= set(component.inputs)
    directory = directory / name
    artifacts = {
        output_name: {"name": output_name, "uri": str(directory / output_name), "type": {"schemaTitle": schema_title}}
        for output_name, schema_title in outputs.items()
    }
    request = {
        "inputs": {"parameterValues": values, "parameters": typed or {}},
        "outputs": {
            "artifacts": {output_name: {"artifacts": [artifacts[output_name]]} for output_name in artifacts},
            "outputFile": str(directory / "out"),
        },
    }
    if source:
        request["inputs"]["artifacts"] = {"source": {"artifacts": [source]}}
    text = json_format.MessageToJson(json_format.ParseDict(request, spec.ExecutorInput()))
    container = component.implementation.container
    assert container.command[0] == "mldpfs" and list(map(str, container.args)) == ["{{$}}"]
    run_cli(*container.command[1:], text)
    output = json_format.MessageToDict(json_format.Parse((directory / "out").read_text(), spec.ExecutorOutput()))
    return {output_name: artifact_list["artifacts"][0] for output_name, artifact_list in output["artifacts"].items()}


def test_pipeline_of_container_components_compiles(kfp, tmp_path):
    steps = components("registry.example/mldpfs")

    @kfp.dsl.pipeline
    def census(source: str):
        data = steps.import_data(source=source, ref="census", options={"names": ["a"]})
        split = steps.split(source=data.outputs["dataset"], tfx=True)
        package = steps.package(source=data.outputs["dataset"], into="some", where="a > 1")
        steps.export(source=split.outputs["dataset"], tfx=True).after(package)

    kfp.compiler.Compiler().compile(census, str(tmp_path / "pipeline.yaml"))
    loaded = kfp.components.load_component_from_file(str(tmp_path / "pipeline.yaml"))
    assert sorted(loaded.pipeline_spec.root.dag.tasks) == [
        f"mldpfs-{step_name}" for step_name in ("export", "import", "package", "split")
    ]


def test_container_steps_pass_on_a_pinned_version(kfp, tmp_path):
    path = save_file(tmp_path, "a.csv", "title\nid,<b>[x](y)|z\n" + "".join(f"{n},v\n" for n in range(30)))
    imported = run_step(
        tmp_path, "import_data", {"source": str(path), "ref": "t", "key": "id", "options": {"skip_lines": 1}}
    )
    metadata = imported["dataset"]["metadata"]
    assert (metadata["version"], metadata["rows"], imported["dataset"]["name"]) == ("1.0.0", 30, "dataset")
    assert isinstance(metadata["digest"], str) and json.loads(metadata["schema"])["id"] == "int64"
    assert imported["dataset"]["uri"] == str(tmp_path / "import_data/dataset")
    summary = Path(imported["summary"]["uri"]).read_text()
    assert "| id | int64 |" in summary and not set("<>[]()") & set(summary) and "|z" not in summary

    mldpfs.write({"id": [99]}, "t", key="id")  # a later version, which the next steps must not see
    split = run_step(tmp_path, "split", {"sides": "train='id < 20' eval='id >= 20'"}, imported["dataset"])
    assert split["metrics"]["metadata"] == {"rows": 30, "columns": 3, "rows_train": 20, "rows_eval": 10}
    package = run_step(
        tmp_path, "package", {"into": "few", "parts": ["t:split"], "where": "id > 17"}, imported["dataset"]
    )
    assert package["metrics"]["metadata"]["rows_train"] == 2
    outputs = {"files": "system.Dataset", "summary": "system.Markdown", "metrics": "system.Metrics"}
    files = run_step(tmp_path, "export", {"split": "eval"}, split["dataset"], outputs)["files"]
    assert pq.read_table(files["uri"])["id"].to_pylist() == list(range(20, 30)) and files["metadata"]["rows"] == 10


def test_steps_accept_vertex_typed_parameters(kfp, tmp_path):
    path = save_file(tmp_path, "a.csv", "5\n6\n")
    string_values = {"source": str(path), "ref": "t", "append": "False", "options": '{"names": ["n"]}', "key": ""}
    imported = run_step(
        tmp_path, "import_data", {}, typed={name: {"stringValue": text} for name, text in string_values.items()}
    )
    assert mldpfs.open("t").to_arrow().to_pydict() == {"n": [5, 6]}
    typed = {"tfx": {"stringValue": "true"}, "part": {"stringValue": "overridden"}}
    split = run_step(tmp_path, "split", {"part": "tfx", "sides": "a=1 b=3"}, imported["dataset"], typed=typed)
    assert split["dataset"]["metadata"]["name"] == "t-tfx"


@pytest.mark.parametrize(
    ("text", "message"),
    [("{{$}}", "executor input"), ("[]", "executor input"), ('{"outputs": {"outputFile": "o"}}', "'source'")],
)
def test_invalid_executor_input_is_rejected(text, message):
    assert message in run_cli("kfp", "import", text, expect_failure=True)


def test_python_components_run_in_the_local_runner(kfp, tmp_path):
    from kfp.dsl import Dataset, Input, Output

    @kfp.dsl.component(base_image="image", install_kfp_package=False)
    def publish(dataset: Output[Dataset]):
        import mldpfs
        from mldpfs.pipelines.kfp.definitions import to_artifact

        to_artifact(mldpfs.write({"n": [1, 2, 3]}, "t"), dataset)
        mldpfs.write({"n": [4]}, "t")

    @kfp.dsl.component(base_image="image", install_kfp_package=False)
    def sum_column(dataset: Input[Dataset]) -> int:
        from mldpfs.pipelines.kfp.definitions import from_artifact

        return sum(from_artifact(dataset).to_arrow()["n"].to_pylist())

    @kfp.dsl.pipeline
    def pipeline() -> int:
        return sum_column(dataset=publish().outputs["dataset"]).output

    kfp.local.init(kfp.local.SubprocessRunner(use_venv=False), pipeline_root=str(tmp_path))
    try:
        assert pipeline().output == 6
    finally:
        kfp.local.config.LocalExecutionConfig.instance = None


def test_artifact_never_opens_different_rows(kfp, tmp_path, isolation):
    artifact = kfp.dsl.Dataset(uri=str(tmp_path / "artifact"))
    with pytest.raises(InvalidArgument, match="no pinned version"):
        from_artifact(artifact)
    to_artifact(ref := mldpfs.write({"n": [1]}, "t"), artifact)
    assert from_artifact(artifact).ref == from_artifact(kfp.dsl.Dataset(uri=str(ref))).ref == ref
    for directory in ("store", "cache"):
        shutil.rmtree(isolation / directory)
    mldpfs.write({"n": [2]}, "t")
    with pytest.raises(Conflict, match="no longer holds"):
        from_artifact(artifact)


def test_split_step_parses_sides_like_the_command_line(kfp, tmp_path):
    ref = mldpfs.write({"id": list(range(200))}, "t", key="id")
    source = {"uri": "unused", "metadata": {"ref": str(ref)}}
    output = run_step(tmp_path, "split", {"sides": "train=80% eval=.2e2"}, source)
    run_cli("split", "t:expected", "train=80%", "eval=.2e2")
    expected = mldpfs.open(mldpfs.package("expected", "t", "t:expected")).to_arrow()
    assert mldpfs.open(output["dataset"]["metadata"]["ref"]).to_arrow().equals(expected)


@pytest.mark.parametrize("sides", ["train=1 train=2", "train", "train='id < 3"])
def test_split_step_rejects_malformed_sides(tmp_path, sides):
    source = {"artifacts": [{"metadata": {"ref": str(mldpfs.write({"id": [1]}, "t", key="id"))}}]}
    inputs = {"artifacts": {"source": source}, "parameterValues": {"sides": sides}}
    with pytest.raises(InvalidArgument, match="each split name once|quoted as in a shell"):
        kfp_steps.run_step("split", json.dumps({"inputs": inputs, "outputs": {"outputFile": str(tmp_path / "out")}}))

"""The commands of the container components. Each reads KFP's ExecutorInput and writes its ExecutorOutput."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mldpfs.api import annotations as parts
from mldpfs.api import export, importing
from mldpfs.api.dataset import Dataset
from mldpfs.api.dataset import open as open_dataset
from mldpfs.catalog.split_arguments import parse_split_arguments
from mldpfs.errors import InvalidArgument
from mldpfs.pipelines.kfp.definitions import describe, from_artifact, to_artifact, write_artifact_file
from mldpfs.spec.refs import Ref
from mldpfs.table.query.view import SPLIT_COLUMN

_MOUNTED_SCHEME = re.compile("^(gs|s3|minio)://")
_MOUNT_POINTS = {"gs": "/gcs/", "s3": "/s3/", "minio": "/minio/"}
_MAX_SUMMARY_ROWS = 100  # columns or splits


@dataclass
class _Artifact:
    """An input or output artifact of a step."""

    name: str = ""
    uri: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        """The local path at which KFP's launcher, or Vertex's mount, provides the artifact."""
        return _MOUNTED_SCHEME.sub(lambda match: _MOUNT_POINTS[match[1]], self.uri)

    def to_dict(self) -> dict[str, Any]:
        """Return the artifact as KFP's RuntimeArtifact message."""
        return {"name": self.name, "uri": self.uri, "metadata": self.metadata}


class _Step:
    """The parameters and artifacts of one step, parsed from the JSON of an ExecutorInput."""

    def __init__(self, executor_input: str) -> None:
        try:
            document = json.loads(executor_input)
            inputs, outputs = document.get("inputs", {}), document["outputs"]
            self.output_file = Path(outputs["outputFile"])
            self._inputs, self.outputs = _parse_artifacts(inputs), _parse_artifacts(outputs)
            typed_values = {
                name: _parse_typed_value(value) for name, value in inputs.get("parameters", {}).items() if value
            }
            self._values = typed_values | inputs.get("parameterValues", {})
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise InvalidArgument(
                f"this is not KFP's executor input ({error!r}): pass the placeholder {{{{$}}}}"
            ) from None

    def get_parameter(self, name: str, expected_type: type = str) -> Any:
        """Return a parameter, or None if it is missing or empty.

        Vertex's typed parameters carry booleans, lists and dicts as JSON text, which is parsed here.
        """
        value = self._values.get(name)
        if isinstance(value, str) and value and expected_type is not str:
            try:
                value = json.loads(value.lower() if expected_type is bool else value)
            except ValueError:
                raise InvalidArgument(
                    f"the parameter {name!r} must be a {expected_type.__name__}, not {value!r}"
                ) from None
        if value and not isinstance(value, expected_type):
            raise InvalidArgument(f"the parameter {name!r} must be a {expected_type.__name__}, not {value!r}")
        return value or None

    def require_parameter(self, name: str) -> str:
        """Return a string parameter. Raise InvalidArgument if it is missing or empty."""
        if (value := self.get_parameter(name)) is None:
            raise InvalidArgument(f"the parameter {name!r} is required")
        return str(value)

    def collect_options(self, *string_names: str, flag_name: str) -> dict[str, Any]:
        """Return the named parameters and the entries of `options` as keywords.

        KFP sends integers as doubles, so whole floats are converted back.
        """
        extra_options = (self.get_parameter("options", dict) or {}).items()
        return {
            **{name: self.get_parameter(name) for name in string_names},
            flag_name: bool(self.get_parameter(flag_name, bool)),
            **{
                name: int(value) if isinstance(value, float) and value.is_integer() else value
                for name, value in extra_options
            },
        }

    def open_source(self) -> Dataset:
        """Open the version in the input artifact `source`."""
        return from_artifact(_get_artifact(self._inputs, "source"))

    def record_output(self, ref: Ref) -> tuple[Dataset, dict[str, Any]]:
        """Record `ref` in the output artifact `dataset`. Return the version and an empty row selection."""
        to_artifact(dataset := open_dataset(ref), _get_artifact(self.outputs, "dataset"))
        return dataset, {}


def _parse_artifacts(section: dict[str, Any]) -> dict[str, _Artifact]:
    """Return the first artifact of each name in the `inputs` or `outputs` section."""
    documents = {
        name: document["artifacts"][0]
        for name, document in section.get("artifacts", {}).items()
        if document.get("artifacts")
    }
    return {
        name: _Artifact(document.get("name", ""), document.get("uri", ""), document.get("metadata") or {})
        for name, document in documents.items()
    }


def _get_artifact(artifacts: dict[str, _Artifact], name: str) -> _Artifact:
    """Return the artifact called `name`, or raise InvalidArgument."""
    if name not in artifacts:
        raise InvalidArgument(f"the component must declare the artifact {name!r}")
    return artifacts[name]


def _parse_typed_value(value: dict[str, Any]) -> Any:
    """Return the Python value of one of Vertex's typed parameters."""
    return int(value["intValue"]) if "intValue" in value else value.get("doubleValue", value.get("stringValue"))


def _run_import(step: _Step) -> tuple[Dataset, dict[str, Any]]:
    """Import `source` into `ref`."""
    options = step.collect_options("format", "pattern", "key", flag_name="append")
    return step.record_output(
        importing.import_data(
            step.require_parameter("source"), step.require_parameter("ref"), progress=False, **options
        )
    )


def _run_split(step: _Step) -> tuple[Dataset, dict[str, Any]]:
    """Publish a split, and a package of the source with it, so that the next step can select rows by split name."""
    source, part = step.open_source().ref, step.get_parameter("part") or "split"
    sides_text = step.get_parameter("sides") or "train=2 eval=1"
    try:
        arguments = shlex.split(sides_text)
    except ValueError as error:
        raise InvalidArgument(f"the parameter 'sides' must be quoted as in a shell ({error}): {sides_text!r}") from None
    split_rules = parse_split_arguments(arguments)
    split_ref = parts.split(
        replace(source, part=part, version=()),
        split_rules,
        dataset=source,
        **step.collect_options("by", flag_name="tfx"),
    )
    return step.record_output(parts.package(step.get_parameter("into") or f"{source.name}-{part}", source, split_ref))


def _run_package(step: _Step) -> tuple[Dataset, dict[str, Any]]:
    """Publish a package of the source and the named parts."""
    part_refs = step.get_parameter("parts", list) or []
    return step.record_output(
        parts.package(
            step.require_parameter("into"), step.open_source().ref, *part_refs, where=step.get_parameter("where")
        )
    )


def _run_export(step: _Step) -> tuple[Dataset, dict[str, Any]]:
    """Export the source to the artifact `files`. Return the source and the row selection that was exported."""
    source, files = step.open_source(), _get_artifact(step.outputs, "files")
    options = step.collect_options("format", "split", "where", flag_name="tfx")
    export.export(source.ref, files.path, progress=False, **options)
    selection = {name: options[name] for name in ("where", "split") if options[name]}
    files.metadata.update(source=str(source.ref), rows=len(source.select(**selection)), **selection)
    return source, selection


STEPS: dict[str, Callable[[_Step], tuple[Dataset, dict[str, Any]]]] = {
    "import": _run_import,
    "split": _run_split,
    "package": _run_package,
    "export": _run_export,
}


def run_step(name: str, executor_input: str) -> Ref:
    """Run the step called `name`, write its outputs, and return the version that it published or exported."""
    step = _Step(executor_input)
    dataset, selection = STEPS[name](step)
    row_count, split_row_counts = len(dataset.select(**selection)), _count_split_rows(dataset, selection)
    if metrics := step.outputs.get("metrics"):
        metrics.metadata.update(
            rows=row_count,
            columns=len(dataset.schema),
            **{f"rows_{split_name}": count for split_name, count in split_row_counts.items()},
        )
    if summary := step.outputs.get("summary"):
        write_artifact_file(summary, _format_summary(dataset, row_count, split_row_counts))
    # KFP rejects an output with an unknown field.
    output = {"artifacts": {name: {"artifacts": [artifact.to_dict()]} for name, artifact in step.outputs.items()}}
    step.output_file.parent.mkdir(parents=True, exist_ok=True)
    step.output_file.write_text(json.dumps(output))
    return dataset.ref


def _count_split_rows(dataset: Dataset, selection: dict[str, Any]) -> dict[Any, int]:
    """Return the row count of the largest splits among the selected rows, by split name."""
    row_counts: Counter[Any] = Counter()
    if SPLIT_COLUMN in dataset.schema.names and not dataset.schema.field(SPLIT_COLUMN).type.num_fields:
        for batch in dataset.to_reader([SPLIT_COLUMN], **selection):
            row_counts.update(
                {entry["values"]: entry["counts"] for entry in batch[0].drop_null().value_counts().to_pylist()}
            )
    return dict(row_counts.most_common(_MAX_SUMMARY_ROWS))


def _format_summary(dataset: Dataset, row_count: int, split_row_counts: dict[Any, int]) -> str:
    """Return the Markdown summary of a step: the version, its columns and its splits."""

    def format_table(headings: tuple[str, str], cells: list[tuple[Any, Any]]) -> str:
        lines = [
            headings,
            ("---", "---"),
            *((_escape_markdown(left), _escape_markdown(right)) for left, right in cells),
        ]
        return "".join(f"| {left} | {right} |\n" for left, right in lines)

    sections = [
        f"# {_escape_markdown(dataset.ref)}\n\n{row_count:,} rows; digest {describe(dataset)['digest']}\n",
        format_table(("Column", "Type"), [(column.name, column.type) for column in dataset.schema][:_MAX_SUMMARY_ROWS]),
        *([format_table(("Split", "Rows"), list(split_row_counts.items()))] if split_row_counts else []),
    ]
    return "\n".join(sections)


def _escape_markdown(value: object) -> str:
    """Replace punctuation with numeric character references, which cannot form a link, tag or table cell."""
    return re.sub(r"[^\w ,-]|_", lambda match: f"&#{ord(match[0])};", str(value))

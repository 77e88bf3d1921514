"""Kubeflow and Vertex Pipelines: a pinned version is passed between steps as a `system.Dataset` artifact.

The reference is in the artifact's metadata. Its URI stays as KFP assigned it, because KFP's launcher fails a step whose
artifact lies outside the pipeline's root; the file there repeats the metadata.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from typing_extensions import Unpack

from mldpfs.api.dataset import Dataset
from mldpfs.api.dataset import open as open_dataset
from mldpfs.errors import InvalidArgument
from mldpfs.pipelines.version_digest import get_manifest_digest, open_verified
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.versions.settings_keywords import SettingsKeywords


class Artifact(Protocol):
    """The attributes of `kfp.dsl.Dataset` that mldpfs uses."""

    uri: str
    metadata: dict[str, Any]

    @property
    def path(self) -> str: ...


def describe(dataset: Dataset) -> dict[str, str | int]:
    """Build the artifact metadata for a version.

    Args:
        dataset: The version to describe.

    Returns:
        `ref`, `name`, `version`, `digest`, `rows` and `schema`. The values are flat, for KFP's pages, and none is a
        large integer, because KFP stores numbers as doubles.
    """
    return {
        "ref": str(dataset.ref),
        "name": dataset.ref.full_name,
        "version": ".".join(map(str, dataset.ref.version)),
        "digest": get_manifest_digest(dataset),
        "rows": len(dataset),
        "schema": json.dumps({field.name: str(field.type) for field in dataset.schema}),
    }


def to_artifact(source: Dataset | RefLike, artifact: Artifact, **settings: Unpack[SettingsKeywords]) -> None:
    """Record a version in a component's output artifact.

    Args:
        source: The version, open or as a reference.
        artifact: The component's `Output[Dataset]`. Its metadata is updated and its file is written.
        **settings: See `SettingsKeywords`.

    Raises:
        NotFound: The version does not exist.
    """
    metadata = describe(source if isinstance(source, Dataset) else open_dataset(source, **settings))
    artifact.metadata.update(metadata)
    write_artifact_file(artifact, json.dumps(metadata, indent=2))


def from_artifact(artifact: Artifact, **settings: Unpack[SettingsKeywords]) -> Dataset:
    """Open the version that a component's input artifact records.

    Args:
        artifact: The component's `Input[Dataset]`. One from `dsl.importer` may have a pinned reference as its URI.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned version.

    Raises:
        InvalidArgument: The artifact names no pinned version.
        Conflict: The reference now identifies different rows, because the store was recreated.
    """
    metadata: Mapping[str, Any] = artifact.metadata or {}
    ref = metadata.get("ref") or artifact.uri
    if "@" not in ref or not Ref.parse(ref).pinned:
        raise InvalidArgument(f"the artifact at {artifact.uri} names no pinned version: create it with to_artifact")
    return open_verified(ref, metadata.get("digest"), **settings)


def write_artifact_file(artifact: Artifact, text: str) -> None:
    """Write the artifact's local file, if it has one. KFP uploads it after the step."""
    if artifact.path and "://" not in artifact.path:
        Path(artifact.path).parent.mkdir(parents=True, exist_ok=True)
        Path(artifact.path).write_text(text, "utf-8")


class Components(NamedTuple):
    """The container components that `components` returns."""

    import_data: Any
    split: Any
    package: Any
    export: Any


def components(image: str) -> Components:
    """Define the container components for import, split, package and export.

    Args:
        image: A container image with `mldpfs` on its path. It needs neither kfp nor a shell.

    Returns:
        The components, as the attributes `import_data`, `split`, `package` and `export`.
    """
    from kfp import dsl
    from kfp.dsl import Dataset, Input, Markdown, Metrics, Output

    def make_container_spec(step: str) -> Any:
        return dsl.ContainerSpec(image, ["mldpfs", "kfp", step], [dsl.PIPELINE_TASK_EXECUTOR_INPUT_PLACEHOLDER])

    # KFP takes the names of components and of their parameters from these functions, so they must not change.
    def mldpfs_import(
        source: str,
        ref: str,
        dataset: Output[Dataset],
        summary: Output[Markdown],
        metrics: Output[Metrics],
        format: str = "",
        pattern: str = "",
        key: str = "",
        append: bool = False,
        options: dict = {},  # type: ignore[type-arg]  # noqa: B006
    ) -> Any:
        return make_container_spec("import")

    def mldpfs_split(
        source: Input[Dataset],
        dataset: Output[Dataset],
        summary: Output[Markdown],
        metrics: Output[Metrics],
        sides: str = "train=2 eval=1",  # text, because a protobuf Struct does not preserve key order
        part: str = "split",
        into: str = "",
        by: str = "",
        tfx: bool = False,
    ) -> Any:
        return make_container_spec("split")

    def mldpfs_package(
        source: Input[Dataset],
        into: str,
        dataset: Output[Dataset],
        summary: Output[Markdown],
        metrics: Output[Metrics],
        parts: list = [],  # type: ignore[type-arg]  # noqa: B006
        where: str = "",
    ) -> Any:
        return make_container_spec("package")

    def mldpfs_export(
        source: Input[Dataset],
        files: Output[Dataset],
        summary: Output[Markdown],
        metrics: Output[Metrics],
        format: str = "",
        split: str = "",
        where: str = "",
        tfx: bool = False,
        options: dict = {},  # type: ignore[type-arg]  # noqa: B006
    ) -> Any:
        return make_container_spec("export")

    steps = mldpfs_import, mldpfs_split, mldpfs_package, mldpfs_export
    for step in steps:
        del step.__annotations__["return"]  # kfp would take it for an output
    return Components(*map(dsl.container_component, steps))

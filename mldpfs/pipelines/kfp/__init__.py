"""Components and artifact helpers for Kubeflow and Vertex Pipelines."""

from mldpfs.pipelines.kfp.definitions import Components, components, describe, from_artifact, to_artifact

__all__ = ["Components", "components", "describe", "from_artifact", "to_artifact"]

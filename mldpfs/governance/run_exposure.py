"""Whether the training runs on a version had read the rows that an erasure removes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from mldpfs.arrow.hashing import Indices
from mldpfs.spec.log_entries import Entry
from mldpfs.spec.refs import Ref

# "read" includes a run about which nothing more is known. "excluded": the stream does not select the rows.
Exposure = Literal["read", "pending", "excluded"]
# Takes one of a run's recorded `streams`, and the row indices in one of its versions.
ExposureFinder = Callable[[Mapping[str, Any], Ref, Indices], Exposure]


def group_models_by_exposure(
    runs: Sequence[tuple[Ref, Entry]], erased_rows: Mapping[Ref, Indices], find_exposure: ExposureFinder
) -> dict[Exposure, list[str]]:
    """Return the models of `runs` under their highest exposure to the `erased_rows` of the runs' versions."""
    exposures: dict[str, set[Exposure]] = {}
    for ref, run in runs:
        found = exposures.setdefault(run["model"], set())
        streams = [stream for stream in run.get("streams", []) if str(ref) in stream["inputs"]]
        if not streams or not len(erased_rows.get(ref, ())):
            found.add("read")
        elif "read" not in found:
            found.update(find_exposure(stream, ref, erased_rows[ref]) for stream in streams)
    return {
        "read": [model for model, found in exposures.items() if "read" in found],
        "pending": [model for model, found in exposures.items() if "pending" in found and "read" not in found],
    }

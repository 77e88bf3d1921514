"""The settings of each side: the candidates that `--sweep` tries, and the best ones, which a normal run uses."""

from __future__ import annotations

from itertools import product
from typing import Any

Setting = dict[str, Any]

# These keys configure the writer. All other keys configure the loader.
LAYOUT_KEYS = ("chunk_mb", "compression", "shards")


def expand_grid(**choices: Any) -> list[Setting]:
    """Return the Cartesian product of `choices`. A list gives alternatives; any other value is constant."""
    lists = [value if isinstance(value, list) else [value] for value in choices.values()]
    return [dict(zip(choices, values)) for values in product(*lists)]


def list_sweep_settings(side: str, shape: str, remote: bool, decode: bool) -> list[Setting]:
    """Return the settings of `side` that `--sweep` tries."""
    if side == "TFRecord":
        return expand_grid(shards=16, buffer_kb=[256, 4096, 32768]) + expand_grid(shards=16, readers=2)
    if side == "WebDataset" and shape == "table":
        return []  # a tar member for each row of 156 bytes would make the data 6.5 times as large
    if decode:
        return {
            "LitData": expand_grid(chunk_mb=64, workers=2, backend=["process", "thread"], decoder="torchvision"),
            "Mosaic": expand_grid(chunk_mb=64, workers=2, decoder="torchvision"),
            "WebDataset": expand_grid(chunk_mb=16, workers=2, decoder="torchvision"),
            "HF": expand_grid(chunk_mb=64, workers=[2, 3], decoder=["torchvision", "pillow"]),
            "Lance": expand_grid(threads=[2, 4], decoder="torchvision"),
        }[side]
    views = {"views": True} if shape in ("photos", "volumes") else {}
    if remote:
        return {
            "LitData": expand_grid(chunk_mb=[4, 16], workers=[0, 2], ahead=16)
            + expand_grid(chunk_mb=64, workers=0, ahead=8)
            + expand_grid(chunk_mb=16, workers=2, backend="thread", ahead=16)
            + (expand_grid(chunk_mb=16, compression="zstd", workers=2, ahead=16) if shape == "tokens" else []),
            "Mosaic": expand_grid(chunk_mb=16, workers=[0, 2, 4], ahead=64, buffer=[None, 4]),
            "WebDataset": expand_grid(chunk_mb=16, workers=[2, 6]),
            "HF": expand_grid(chunk_mb=64, buffer=[0, 10], **views),
            "Lance": expand_grid(threads=[4, 16], **views),
        }[side]
    return {
        "LitData": expand_grid(chunk_mb=64, workers=[0, 2]) + expand_grid(chunk_mb=64, workers=2, backend="thread"),
        "Mosaic": expand_grid(chunk_mb=64, workers=[0, 2]),
        "WebDataset": expand_grid(chunk_mb=16, workers=[0, 2]),
        "HF": expand_grid(chunk_mb=64, workers=[0, 2])
        + expand_grid(chunk_mb=64, buffer=[16, 64, 256] if shape == "table" else [4, 16])
        + (expand_grid(chunk_mb=64, **views) if views else []),
        "Lance": expand_grid(threads=[2, 4]) + (expand_grid(threads=2, **views) if views else []),
    }[side]


def list_best_settings(side: str, shape: str, remote: bool, decode: bool) -> list[Setting]:
    """Return the fastest settings of the sweep on two cores, including near ties and the winner of each metric.

    A peer that is far from the fastest has none, because each copy of the data takes 4 GiB.
    """
    if side == "TFRecord":
        return expand_grid(shards=16, buffer_kb=4096)
    if decode:
        return {
            "LitData": expand_grid(chunk_mb=64, workers=2, backend=["process", "thread"], decoder="torchvision"),
            "HF": expand_grid(chunk_mb=64, workers=2, decoder="torchvision"),
        }.get(side, [])
    has_blobs = shape in ("photos", "volumes")
    if remote:
        return {
            "LitData": expand_grid(chunk_mb=16, workers=0, ahead=16)
            + expand_grid(chunk_mb=16, workers=2, backend="thread", ahead=16),
            "WebDataset": [] if has_blobs else expand_grid(chunk_mb=16, workers=6),  # for its first batch
        }.get(side, [])
    return {
        "LitData": expand_grid(chunk_mb=64, workers=0) if shape == "photos" else [],
        "HF": expand_grid(chunk_mb=64)
        + (expand_grid(chunk_mb=64, views=True) if has_blobs else [])
        + (expand_grid(chunk_mb=64, buffer=64) if shape == "table" else []),
    }.get(side, [])

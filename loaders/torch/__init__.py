"""PyTorch datasets and a resumable DataLoader."""

from .data_loader import DataLoaderKeywords, StreamingDataLoader
from .map_dataset import MapDataset
from .streaming_dataset import StreamingDataset

__all__ = ["DataLoaderKeywords", "MapDataset", "StreamingDataLoader", "StreamingDataset"]

"""Hugging Face transformers' `Trainer` on a `StreamingDataset`."""

from .trainer import StreamingTrainer, StreamingTrainerMixin

__all__ = ["StreamingTrainer", "StreamingTrainerMixin"]

"""A stream as a `tf.data.Dataset`."""

from .dataset import make_dataset

__all__ = ["make_dataset"]

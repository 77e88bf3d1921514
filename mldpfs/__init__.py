"""Versioned training data in a plain bucket: mount it, or stream it into PyTorch and TensorFlow."""

# fsspec and other lazily imported dependencies need this module, whose import fails once the main thread has returned.
import concurrent.futures.thread  # noqa: F401

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

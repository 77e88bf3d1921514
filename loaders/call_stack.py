"""Detecting on the call stack the trainers and loaders that do not identify themselves to a dataset."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any

from mldpfs.errors import InvalidArgument

_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

# For each class that a loader looks for: the packages that define it, and its module within them.
_CLASS_LOCATIONS = {
    "DataLoaderDispatcher": (("accelerate",), "data_loader"),
    "IterableDatasetShard": (("accelerate",), "data_loader"),
    "_FitLoop": (_LIGHTNING_PACKAGES, "loops.fit_loop"),
    "_BaseDataLoaderIter": (("torch",), "utils.data.dataloader"),
    "_IterableDatasetFetcher": (("torch",), "utils.data._utils.fetch"),
    "Trainer": (("transformers",), "trainer"),
    "TFDatasetAdapter": (("keras",), "src.trainers.data_adapters.tf_dataset_adapter"),
}


def find_callers(*class_names: str, method: str | None = None) -> Iterator[Any]:
    """Yield the instances of these classes whose methods are running on this thread, innermost first."""
    classes = tuple(loaded_class for class_name in class_names for loaded_class in _find_loaded_classes(class_name))
    frame = sys._getframe().f_back
    while frame:
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self" and method in (None, code.co_name):
            caller = frame.f_locals.get("self")
            if issubclass(type(caller), classes):
                yield caller
        frame = frame.f_back


def _find_loaded_classes(class_name: str) -> Iterator[type]:
    """Yield the class of this name in each imported package. Raise InvalidArgument if such a package lacks it."""
    packages, module = _CLASS_LOCATIONS[class_name]
    for package in filter(sys.modules.get, packages):
        current_class = getattr(sys.modules.get(f"{package}.{module}"), class_name, None)
        if current_class is None:
            version = getattr(sys.modules[package], "__version__", "")
            raise InvalidArgument(
                f"{package} {version} has no class {module}.{class_name}, which mldpfs needs to keep it from losing or "
                f"repeating rows: upgrade mldpfs, or install a release of {package} that has this class"
            )
        yield current_class


def is_keras_running() -> bool:
    """Return whether any thread is inside Keras. TensorFlow may run a dataset on another thread than its consumer."""
    modules = (
        frame.f_globals.get("__name__", "")
        for innermost_frame in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost_frame)
    )
    return any(module.startswith(("keras.", "tf_keras.")) for module in modules)

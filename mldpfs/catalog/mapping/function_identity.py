"""Identifies a user's function: a description for the log, and a fingerprint for its checkpoints."""

import dis
import functools
import importlib.util
import inspect
import logging
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

from blake3 import blake3

log = logging.getLogger("mldpfs")

# Attributes that the interpreter derives or caches, or that do not affect results.
_IGNORED_CLASS_ATTRIBUTES = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}


def describe_function(function: Callable[..., Any]) -> str:
    """Return the qualified name of `function` and a hash of its code. No captured value or argument contributes."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    named = function if hasattr(function, "__qualname__") else type(function)
    name = f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f"{name} (code {_hash_value(code)[:12]})" if code else name


def compute_fingerprint(*values: Any) -> str | None:
    """Return a hash of `values` with all code and data that they reference, or None if one cannot be pickled."""
    try:
        return _hash_value((sys.version, version("mldpfs"), values))
    except Exception as error:  # pickling runs arbitrary `__reduce__` methods
        log.info("this map cannot resume after a failure, because `function` cannot be pickled: %s", error)
        return None


def _hash_value(value: Any) -> str:
    hasher = blake3()
    file = SimpleNamespace(write=lambda data: hasher.update(bytes(data)))
    _FingerprintPickler(file, protocol=4).dump(value)
    return hasher.hexdigest()


class _FingerprintPickler(pickle.Pickler):
    """Writes bytes that are equal in every process for equal code and data. They cannot be unpickled.

    Pickle names a function or class, which hides an edit, and cloudpickle adds random ids and line numbers.
    """

    def persistent_id(self, value: Any) -> Any:
        """Replace a set, whose order differs between processes, with its sorted hashes."""
        if type(value) in (set, frozenset):
            return " ".join(["set", *sorted(map(_hash_value, value))])
        return None

    def reducer_override(self, value: Any) -> Any:
        """Pickle the state of code objects. Pickle memoizes an object before its state, so cycles end."""
        state = None if value is list else _get_state(value)
        return NotImplemented if state is None else (list, (), state)


def _get_state(value: Any) -> tuple[Any, ...] | None:
    """Return what determines the behaviour of `value`, or None if its ordinary pickle does."""
    if isinstance(value, CodeType):
        signature = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames, value.co_freevars
        return value.co_code, value.co_consts, value.co_names, getattr(value, "co_exceptiontable", b""), signature
    if isinstance(value, ModuleType):
        return _get_module_state(value)
    if isinstance(value, FunctionType):
        return _get_function_state(value)
    if isinstance(value, type):
        if _is_library(value.__module__):
            return _describe_module(value.__module__), value.__qualname__
        attributes = {name: item for name, item in vars(value).items() if name not in _IGNORED_CLASS_ATTRIBUTES}
        return value.__qualname__, value.__bases__, attributes
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return (value.__wrapped__,)
    if isinstance(value, GetSetDescriptorType):
        return (value.__qualname__,)
    if isinstance(value, MappingProxyType):
        return (dict(value),)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # its pickle has a memory address
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), blake3(data).hexdigest()
    return None


def _get_module_state(module: ModuleType) -> tuple[Any, ...]:
    """Return the name of `module`, and for user code its source and scalars: any callee may read its attributes."""
    description, attributes = _describe_module(module.__name__), vars(module)
    if _is_library(module.__name__):
        return (description,)
    scalars = {
        name: value
        for name, value in attributes.items()
        if isinstance(value, str | int | float) and not name.startswith("__")
    }
    path = Path(attributes.get("__file__") or "")
    return description, path.read_bytes() if path.is_file() else None, scalars


def _get_function_state(function: FunctionType) -> tuple[Any, ...]:
    """Return the code of `function` and its captured values, and for user code the globals and imports that it uses."""
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    state = function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), captured
    module_name = function.__globals__.get("__name__", "__main__")
    if _is_library(module_name):
        return _describe_module(module_name), *state
    instructions = list(_iter_instructions(function.__code__))
    names = sorted({item.argval for item in instructions if item.opcode in dis.hasname})
    global_names = sorted({item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    global_values = {name: function.__globals__[name] for name in global_names if name in function.__globals__}
    imports = [_describe_import(item.argval, function) for item in instructions if item.opname == "IMPORT_NAME"]
    modules = [value for value in [*global_values.values(), *captured] if isinstance(value, ModuleType)]
    attributes = []
    for module in modules:  # grows with the submodules, for `package.module.name`
        if not _is_library(module.__name__):
            values = {name: vars(module)[name] for name in names if name in vars(module)}
            modules.extend(value for value in values.values() if isinstance(value, ModuleType) and value not in modules)
            attributes.append(values)
    return *state, global_values, imports, attributes


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)


def _describe_import(name: str, function: FunctionType) -> list[Any]:
    """Return the source files of the user's packages that an import inside `function` may load, or a library's path."""
    sources: list[Any] = []
    for package in filter(None, (name, function.__globals__.get("__package__"))):  # the import may be relative
        spec = importlib.util.find_spec(package.partition(".")[0])
        if spec is None or spec.name == "mldpfs" or spec.origin in ("built-in", "frozen"):
            continue
        if spec.origin and _is_installed(spec.origin):
            sources.append((spec.origin, Path(spec.origin).stat().st_mtime_ns))
            continue
        paths = [path for directory in spec.submodule_search_locations or () for path in Path(directory).rglob("*.py")]
        sources.extend(path.read_bytes() for path in sorted(paths) or [Path(spec.origin or "")])
    return sources


def _is_library(module_name: str) -> bool:
    """Return whether a module is installed code, which its name and version identify."""
    package = module_name.partition(".")[0]
    path = getattr(sys.modules.get(module_name), "__file__", None) or getattr(sys.modules.get(package), "__file__", "")
    if package in ("__main__", "mldpfs"):
        return package == "mldpfs"
    return _is_installed(path) if path else package in sys.stdlib_module_names


def _is_installed(path: str) -> bool:
    return path.startswith(sysconfig.get_path("stdlib") + "/") or "/site-packages/" in path or "/dist-packages/" in path


def _describe_module(module_name: str) -> str:
    package = sys.modules.get(module_name.partition(".")[0])
    return f"{module_name} {vars(package).get('__version__') if package else None}"

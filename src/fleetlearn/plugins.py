"""The user's own objects: named as `file.py:name`, by an installed package's entry point, or given in Python."""

import importlib.util
import inspect
import re
import secrets
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import PydanticUserError

from fleetlearn.errors import InputError, suggestion
from fleetlearn.files import digest, fingerprint
from fleetlearn.neighbour_modules import Loader, code_files, offer
from fleetlearn.provenance.hooks import record_accesses
from fleetlearn.provenance.import_graph import ImportGraph
from fleetlearn.provenance.loaded_modules import register_modules, unload_outdated_modules

_PLAIN = bool | int | float | str
_OBJECT = "object:"
_MODULE_PREFIX = "fleetlearn_user_"
_UNANNOTATED = ("model-field-missing-annotation", "model-field-overridden")
_ENTRY_POINTS = {
    "method": "fleetlearn.methods",
    "task.name": "fleetlearn.tasks",
    "task.model": "fleetlearn.models",
    "radio.link_model": "fleetlearn.link_models",
}

held: dict[str, object] = {}
"""Objects given in Python, by the text that stands for each in a scenario."""


def hold(value: object) -> str:
    """Nothing shows whether an object has changed, so it gets a new name each time."""
    reference = f"{_OBJECT}{getattr(value, '__name__', type(value).__name__)}-{secrets.token_hex(4)}"
    held[reference] = value
    return reference


def installed(key: str) -> list[str]:
    return sorted(entry_points(group=_ENTRY_POINTS[key]).names)


def source_file(reference: str) -> Path | None:
    """The file, if the reference is to one."""
    file = reference.rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None


def check(reference: str, key: str, built_in: tuple[str, ...] = ()) -> None:
    """Refuse what names nothing, without running any of the user's code."""
    if path := source_file(reference):
        if not path.is_file():
            raise InputError(f"{key}: {path} does not exist. Check the path.")
    elif reference.endswith(".py"):
        raise InputError(f"{key}: {reference} does not say what to use from the file. Write it as file.py:name.")
    elif reference.startswith(_OBJECT):
        if reference not in held:
            raise InputError(f"{key} was a Python object, which a run folder does not keep. Give it again.")
    elif reference not in (names := installed(key)):
        remedy = suggestion(reference, [*built_in, *names, "file.py:name"])
        raise InputError(f"{key}: {reference} is neither built in nor installed. {remedy}")


def load(reference: str, key: str) -> Any:
    """The object that `reference` names. `key` says where the user wrote it."""
    check(reference, key)
    if reference in held:
        return held[reference]
    path, name = source_file(reference), reference.rpartition(":")[2]
    if path is None:
        with blamed(f"{key}: could not import {reference}", reference), record_accesses():
            return entry_points(group=_ENTRY_POINTS[key])[reference].load()
    module = _import(path, key, reference)
    if not hasattr(module, name):
        defined = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
        raise InputError(f"{key}: {path} defines no {name}. {suggestion(name, defined)}")
    return getattr(module, name)


def unload_outdated() -> None:
    """Make the next `load` import again each file whose imports, or the files that it read, have changed."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_MODULE_PREFIX)]
    if modules:
        unload_outdated_modules({str(module.__file__) for module in modules})


@contextmanager
def blamed(doing: str, reference: str) -> Iterator[None]:
    """Run the user's code, and make its exception one line with the place in their file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        path = source_file(reference)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" at {path}{f', line {lines[-1]}' if lines else ''}" if path else ""
        raise InputError(f"{doing}{place}: {_explained(error)}") from error


def _explained(error: Exception) -> str:
    lacks_type = isinstance(error, PydanticUserError) and error.code in _UNANNOTATED
    if lacks_type and (name := re.search(r"[`'](\w+)", str(error))):
        return f"{name[1]} has no type. Declare a setting with one, as in `{name[1]}: float = 0.5`."
    return f"{type(error).__name__}: {error}"


def code_digest(value: Any, fixed_base: type | None = None, fixed_constants: Sequence[str] = ()) -> str:
    """Changes with the code of a class or function, and with the plain values that it has or reads around it.

    Where its code is in no file, as in a notebook, or it closes over other objects, it changes every time.
    `fixed_constants` are hashed in place of the values of `fixed_base` and its bases.
    """
    bases = [base for base in getattr(value, "__mro__", ()) if base not in getattr(fixed_base, "__mro__", ())]
    members = [item for base in bases for item in vars(base).items()] or [("", value)]
    around: list[tuple[str, Any]] = [(name, member) for name, member in members if not name.startswith("__")]
    try:
        # Python keeps a class's annotations in a function of its own making, which closes over the class.
        for function in (each for name, each in members if inspect.isfunction(each) and "__annotate" not in name):
            if "site-packages" not in function.__code__.co_filename:
                seen = inspect.getclosurevars(function)
                if not all(isinstance(each, _PLAIN) or name == "__class__" for name, each in seen.nonlocals.items()):
                    return secrets.token_hex()
                around += [*seen.nonlocals.items(), *seen.globals.items()]
        plain = sorted([*fixed_constants, *(f"{name}={each!r}" for name, each in around if isinstance(each, _PLAIN))])
        return fingerprint([*map(digest, code_files(Path(inspect.getfile(value)))), plain])
    except OSError, TypeError, ValueError:
        return secrets.token_hex()


def identity(reference: str, key: str) -> object:
    """Changes when what the reference names does, and not when its file moves."""
    if path := source_file(reference):
        return [*map(digest, code_files(path)), reference.rpartition(":")[2]]
    return reference if reference in held else [reference, code_digest(load(reference, key))]


def _import(path: Path, key: str, reference: str) -> ModuleType:
    files = code_files(path)
    name = f"{_MODULE_PREFIX}{fingerprint([str(path), *map(digest, files)])[:16]}"
    offer(path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path, loader=Loader(name, str(path)))
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with blamed(f"{key}: importing failed", reference), record_accesses():
                spec.loader.exec_module(module)
        except InputError:
            del sys.modules[name]
            raise
        register_modules(ImportGraph(), [str(path)])
    return sys.modules[name]

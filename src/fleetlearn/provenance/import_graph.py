"""The modules that a source file depends on, including those that were imported before any recording began."""

import ast
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath
from types import ModuleType

from fleetlearn.provenance.locations import Signature, classify_path, get_signature

_READER_NAME = re.compile(r"open|load|read", re.IGNORECASE)
_WRITE_MODE = re.compile(r"[wax][bt+]*")


def get_module_file(module: object) -> str | None:
    """Never call a module's `__getattr__`, which may import lazily."""
    file = object.__getattribute__(module, "__dict__").get("__file__") if issubclass(type(module), ModuleType) else None
    return file if isinstance(file, str) else None


class ImportGraph:
    """A snapshot of `sys.modules`. An import statement is an edge only if its target has been imported."""

    def __init__(self) -> None:
        self.modules = {file: module for module in list(sys.modules.values()) if (file := get_module_file(module))}

    def find_reachable(self, roots: Iterable[str], is_followed: Callable[[str], bool]) -> set[str]:
        """Return `roots` and the files that they import, recursing into those for which `is_followed` is True."""
        reachable, pending = set[str](), list(roots)
        while pending:
            if (file := pending.pop()) not in reachable:
                reachable.add(file)
                if is_followed(file):
                    pending += filter(
                        None, (get_module_file(sys.modules.get(name)) for name in self._list_imports(file))
                    )
        return reachable

    def find_user_files(self, roots: Iterable[str]) -> set[str]:
        return set(filter(is_user_file, self.find_reachable(roots, is_user_file)))

    def list_named_files(self, file: str) -> Iterator[str]:
        """Yield the existing files that the module's import-time reads name, by a literal or a global."""
        namespace = vars(self.modules[file]) if file in self.modules else {}
        for call in _parse_statements(file, get_signature(file)):
            if isinstance(call, ast.Call):
                values = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant)]
                values += [namespace.get(node.id) for node in ast.walk(call) if isinstance(node, ast.Name)]
                names = [str(value) for value in values if issubclass(type(value), str | PurePath)]
                if not any(map(_WRITE_MODE.fullmatch, names)):
                    paths = (os.path.join(base, name) for base in ("", os.path.dirname(file)) for name in names)
                    yield from map(os.path.abspath, filter(os.path.isfile, paths))

    def _list_imports(self, file: str) -> Iterator[str]:
        package = getattr(self.modules.get(file), "__package__", None)
        for statement in _parse_statements(file, get_signature(file)):
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    yield from _list_ancestors(alias.name)
            elif isinstance(statement, ast.ImportFrom) and (package or not statement.level):
                with suppress(ImportError):  # a relative import beyond the top-level package
                    name = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
                    yield from _list_ancestors(name)
                    namespace = getattr(sys.modules.get(name), "__dict__", {})
                    for alias in statement.names:
                        yield f"{name}.{alias.name}"
                        if isinstance(member := namespace.get(alias.name), type):
                            yield member.__module__


def is_user_file(file: str) -> bool:
    return classify_path(file) == "user"


def _list_ancestors(module_name: str) -> list[str]:
    parts = module_name.split(".")
    return [".".join(parts[: index + 1]) for index in range(len(parts))]


@lru_cache(1024)
def _parse_statements(file: str, _signature: Signature) -> list[ast.AST]:
    """Return the import statements of `file`, and its import-time calls whose names suggest that they read a file."""
    try:
        tree = ast.parse(Path(file).read_bytes() if file.endswith(".py") else "")
    except OSError, SyntaxError, ValueError, RecursionError:
        return []
    calls = list(_walk_calls(tree, {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}))
    return [
        *(node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)),
        *(call for call in calls if _READER_NAME.search(getattr(call.func, "attr", getattr(call.func, "id", "")))),
    ]


def _walk_calls(parent: ast.AST, unvisited_functions: dict[str, ast.FunctionDef]) -> Iterator[ast.Call]:
    """Yield the calls in `parent` outside function definitions, and in the module's functions that those call."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Call):
            yield node
            if function := unvisited_functions.pop(getattr(node.func, "id", ""), None):
                yield from _walk_calls(function, unvisited_functions)
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _walk_calls(node, unvisited_functions)

"""The user's modules that this process has loaded: what they depend on, and unloading those that are outdated."""

import importlib
import importlib.util
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from fleetlearn.provenance.import_graph import ImportGraph, get_module_file, is_user_file
from fleetlearn.provenance.locations import get_signature
from fleetlearn.provenance.recording import Access, Accesses, access_history, module_signatures

INFERRED_LINE = 0
"""The line in the call site of an access that was inferred from the source, rather than observed."""


def register_modules(graph: ImportGraph, roots: Iterable[str]) -> set[str]:
    """Return the user's source files among `roots` and their imports, and track those imported before any recording."""
    files = _find_dependency_files(graph, roots)
    for file in files - module_signatures.keys():
        module_signatures[file], site = get_signature(file), ((file, INFERRED_LINE),)
        access_history[site] = {
            Access("read", path, site): get_signature(path) for path in graph.list_named_files(file)
        }
    return files


def list_defining_files(value: object) -> list[str]:
    """Return the files of the modules that define `value` and, if it is a class, its bases."""
    names = (str(getattr(definition, "__module__", None)) for definition in getattr(value, "__mro__", [value]))
    return [
        file for name in names if not name.startswith("pydantic.") if (file := get_module_file(sys.modules.get(name)))
    ]


def unload_outdated_modules(roots: Collection[str]) -> None:
    """Unload each module reachable from the files `roots` if its source, its imports or a file that it read changed."""
    graph = ImportGraph()
    files = _find_dependency_files(graph, roots)
    edited = {file for file in files & module_signatures.keys() if module_signatures[file] != get_signature(file)}
    sites = [(site[-1][0], accesses) for site, accesses in list(access_history.items()) if site[-1][0] in files]
    if not (changed := edited | {file for file, accesses in sites if _may_have_changed(accesses)}):
        return
    outdated = {file for file in files if _find_dependency_files(graph, [file]) & changed}
    outdated.discard(get_module_file(sys.modules.get("__main__")) or "")
    for file in edited:
        with suppress(OSError):  # bytecode is validated by size and whole seconds, which can miss a quick edit
            Path(importlib.util.cache_from_source(file)).unlink()
    _unload_modules(outdated)
    importlib.invalidate_caches()


def _may_have_changed(accesses: Accesses) -> bool:
    """A directory listing has no signature, so it always may have."""
    return any(
        access.type == "glob" or (access.type != "write" and get_signature(access.path) != signature)
        for access, signature in list(accesses.items())
    )


def _find_dependency_files(graph: ImportGraph, roots: Iterable[str]) -> set[str]:
    files = graph.find_user_files(roots)
    while added := _list_executed_sources(files) - files:
        files |= graph.find_user_files(added)
    return files


def _list_executed_sources(files: Collection[str]) -> set[str]:
    """Return the source files that code in `files` has imported dynamically, as with `importlib.import_module`."""
    sites = [accesses for site, accesses in list(access_history.items()) if site[-1][0] in files]
    return {access.path for accesses in sites for access in list(accesses) if access.path in module_signatures}


def _unload_modules(files: set[str]) -> None:
    """Also unload the submodules of a package, which a new import of it would otherwise lack as attributes."""
    loaded = {name: file for name, module in list(sys.modules.items()) if (file := get_module_file(module))}
    prefixes = tuple(f"{name}." for name, file in loaded.items() if file in files)
    for name in [name for name, file in loaded.items() if f"{name}.".startswith(prefixes) and is_user_file(file)]:
        module, (parent, _, attribute) = sys.modules.pop(name), name.rpartition(".")
        if getattr(sys.modules.get(parent), "__dict__", {}).get(attribute) is module:
            delattr(sys.modules[parent], attribute)  # `from parent import attribute` would return it
    for site in [site for site in access_history if site[-1][0] in files]:
        del access_history[site]

"""Building a run's `Dependencies` from the file accesses of its preparation and its simulation."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from fleetlearn import plugins
from fleetlearn.experiment.dependencies import MODIFIED_WHILE_IN_USE, Dependencies, FileState
from fleetlearn.experiment.paths import CODE_KEYS, references
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.experiment.versions import SOURCE_DIGESTS, get_shared_source_digests, get_versions
from fleetlearn.provenance.hooks import record_accesses
from fleetlearn.provenance.import_graph import ImportGraph, is_user_file
from fleetlearn.provenance.loaded_modules import INFERRED_LINE, list_defining_files, register_modules
from fleetlearn.provenance.locations import PACKAGE_DIRECTORY, classify_path, get_signature
from fleetlearn.provenance.recording import Access, Accesses, Recording, access_history, module_signatures
from fleetlearn.world.maps import open_map

_METHODS_DIRECTORY = os.path.join(PACKAGE_DIRECTORY, "methods")
_MAX_PREPARATION_COUNT = 8

_preparations: dict[str, Accesses] = {}
"""The accesses of the latest preparations. All runs of one scenario and seed share one, and forked runs inherit it."""


@contextmanager
def record_preparation(scenario: Scenario, seed: int) -> Iterator[None]:
    with record_accesses() as recording:
        yield
        _preparations.pop(key := _get_preparation_key(scenario, seed), None)
        _preparations[key] = recording.get_accesses()
    for key in list(_preparations)[:-_MAX_PREPARATION_COUNT]:
        del _preparations[key]


def _get_preparation_key(scenario: Scenario, seed: int) -> str:
    return repr((scenario.task, scenario.world, scenario.duration, seed))


class DependencyCollector:
    def __init__(self, run: Planned, recording: Recording, is_live: bool, resumed: Dependencies | None) -> None:
        """`resumed` is the record in the checkpoint that the run continues from."""
        self._run, self._recording, self._is_live = run, recording, is_live
        self._state = FileState(run.output_directory)
        self._inputs = {key: {path: self._state.hash_file(path) for path in paths} for key, paths in _list_inputs(run)}
        directories = [*(path for paths in self._inputs.values() for path in paths), os.path.abspath(run.folder)]
        self._untracked_prefixes = tuple(directory + os.sep for directory in directories)
        self._cache_prefix = platformdirs.user_cache_dir("fleetlearn") + os.sep
        self._accesses = dict(_preparations[_get_preparation_key(run.scenario, run.seed)])
        for path in _list_setting_files([run.scenario.task.options, run.entry.settings()]):
            self._accesses[Access("probe", path)] = get_signature(path)
        for path in resumed.files if resumed else ():
            self._accesses[Access("read", path)] = get_signature(path)
        self._accesses |= {Access("glob", pattern): None for pattern in (resumed.listings if resumed else ())}

    def collect(self) -> tuple[Dependencies, dict[str, str]]:
        """Return the dependencies so far, and the library versions."""
        graph, accesses = ImportGraph(), self._accesses | self._recording.get_accesses()
        reads = [access for access in accesses if access.type != "write"]
        roots = {*_list_root_files(self._run), *(file for access in reads for file, _ in access.call_site)}
        roots |= {access.path for access in reads if access.path in module_signatures}
        modules = register_modules(graph, roots)
        accesses = _get_inherited_accesses(modules, accesses) | accesses
        imported = graph.find_reachable(roots | modules, lambda file: is_user_file(file) or _is_method_file(file))
        method_paths = [f"methods/{os.path.basename(file)}" for file in sorted(filter(_is_method_file, imported))]
        source = get_shared_source_digests(self._is_live) | {path: SOURCE_DIGESTS[path] for path in method_paths}
        libraries = [
            graph.modules[file] for file in imported & graph.modules.keys() if classify_path(file) == "library"
        ]
        accesses = {access: signature for access, signature in accesses.items() if self._is_tracked(access)}
        listings = {access.path: self._state.hash_listing(access.path) for access in accesses if access.type == "glob"}
        dependencies = Dependencies(
            self._inputs,
            self._hash_files(accesses),
            listings,
            source,
            self._run.get_anchors(),
            self._run.has_released_defaults,
        )
        return dependencies, get_versions({library.__name__.partition(".")[0] for library in libraries})

    def _is_tracked(self, access: Access) -> bool:
        if access.path in module_signatures:  # even in the cache, where a cluster's workers store the user's source
            return True
        if any(line == INFERRED_LINE for _, line in access.call_site):  # a script may read its results afterwards
            return not Path(access.path).is_relative_to(self._run.output_directory)
        is_cached = access.path.startswith(self._cache_prefix) or f"{os.sep}fleetlearn-cache-" in access.path
        return not is_cached and not (access.path + os.sep).startswith(self._untracked_prefixes)

    def _hash_files(self, accesses: Accesses) -> dict[str, str | None]:
        """Files that the run wrote are outputs, and those that it deleted were temporary."""
        outputs = {access.path for access in accesses if access.type == "write"}
        digests: dict[str, str | None] = {}
        for (access_type, path, _), old in accesses.items():
            if access_type == "glob" or path in outputs or (new := get_signature(path)) == ():
                continue
            if new == old:
                digests.setdefault(path, self._state.hash_file(path))
            elif new and access_type == "read":
                digests[path] = MODIFIED_WHILE_IN_USE
        return dict(sorted(digests.items()))


def _get_inherited_accesses(modules: set[str], accesses: Accesses) -> Accesses:
    """Return what `modules` read before this run, at call sites that it did not reach: at import, or into a cache."""
    inherited = {Access("read", file): module_signatures[file] for file in modules}
    reached_sites = {access.call_site for access in accesses}
    for site, earlier_accesses in list(access_history.items()):
        if site[-1][0] in modules and site not in reached_sites:
            inherited |= earlier_accesses
    return inherited


def _is_method_file(file: str) -> bool:
    """The package's `__init__.py` imports every method, and computes nothing."""
    return os.path.dirname(file) == _METHODS_DIRECTORY and os.path.basename(file) != "__init__.py"


def _list_root_files(run: Planned) -> Iterator[str]:
    """Yield the source files that define the run's methods, task, model and link model."""
    objects: list[object] = [type(entry.method) for entry in (run.entry, *run.entry.of_groups.values())]
    for key, reference in references(run.scenario, CODE_KEYS):
        if not plugins.source_file(reference):
            objects.append(plugins.load(reference, key))
    for value in objects:
        yield from list_defining_files(value)
    yield from run.get_source_files().values()


def _list_inputs(run: Planned) -> Iterator[tuple[str, list[str]]]:
    for key, value in references(run.scenario):
        if key not in CODE_KEYS:
            yield key, [value, *map(str, open_map(value).files if key == "world.map" else ())]


def _list_setting_files(value: object) -> Iterator[str]:
    """Yield the existing files that strings in `value` name, which code may open without raising an audit event."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _list_setting_files(item)
    elif isinstance(value, str) and os.path.isfile(path := os.path.expanduser(value)):
        yield os.path.abspath(path)

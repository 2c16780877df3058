"""The roads that SUMO drives on: the built-in town, or a network, scenario, OpenStreetMap or OpenDRIVE file."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np

from fleetlearn import cache
from fleetlearn.arrays import Array
from fleetlearn.content import check_bytes, unpack
from fleetlearn.errors import InputError
from fleetlearn.files import digest, replacing
from fleetlearn.supervision import run_supervised
from fleetlearn.world.driving_side import is_left_hand_opendrive, is_left_hand_osm, swap_opendrive_sides
from fleetlearn.world.xml import NotXmlError, first_element, root_name, visit_elements

_TOWN = (
    "--grid --grid.number 8 --grid.length 135 --perturb-x 18 --perturb-y 18 --seed 1 --default.lanenumber 1 "
    "--default.lanewidth 3.5 --default.speed 8.33 --sidewalks.guess --crossings.guess --no-turnarounds "
    "--default-junction-type traffic_light --tls.cycle.time 40 --default.junctions.radius 6 "
    "--junctions.internal-link-detail 9"
)
# SUMO's advice for OpenStreetMap, with only the roads that cars use, and sidewalks for the pedestrians.
_FROM_OSM = (
    "--keep-edges.by-vclass passenger --geometry.remove --ramps.guess --junctions.join --tls.guess-signals "
    "--tls.discard-simple --tls.join --sidewalks.guess --crossings.guess --no-turnarounds.except-deadend "
    "--xml-validation never --no-warnings"
)
_FROM_OPENDRIVE = "--xml-validation never --no-warnings"
_DEMAND_TAGS = {"vehicle", "trip", "flow", "person", "personFlow"}
MAX_BYTES = 2_000_000_000
_SCENARIO_ROOTS = ("configuration", "sumoConfiguration")
MAP_ROOTS = ("osm", "OpenDRIVE", "net", *_SCENARIO_ROOTS)
# The sections of a configuration that shape traffic. The others ask for output, a GUI or a server.
_TRAFFIC_SECTIONS = ("input", "time", "processing", "routing")


@dataclass(frozen=True)
class Map:
    name: str
    network: Path
    identity: list[str]
    """Changes whenever the traffic on it would."""
    options: dict[str, str] = field(default_factory=dict)
    """A scenario's own SUMO options, with absolute paths."""
    files: list[Path] = field(default_factory=list)
    """Those that a scenario needs besides."""
    demand_files: list[Path] = field(default_factory=list)
    """A scenario's route files, and its other input files that insert vehicles or persons."""

    @property
    def has_demand(self) -> bool:
        return bool(self.demand_files)

    def georeference(self) -> dict[str, str]:
        """The network's <location>, if its `projParameter` is one that PROJ knows. SUMO's own are single marks."""
        location = first_element(self.network, "location")[1]
        return location if len(location.get("projParameter", "")) > 1 else {}


def open_map(setting: str) -> Map:
    if setting == "town":
        return Map("the town", _town(), [_TOWN])
    path = Path(setting)
    root = root_name(path)
    if root == "osm":
        hint = "Export an area with streets from OpenStreetMap, with its ways and their nodes."
        return _convert_map(setting, "--osm-files", _FROM_OSM, is_left_hand_osm, hint)
    if root == "OpenDRIVE":
        hint = "Export roads with lanes of type driving."
        return _convert_map(setting, "--opendrive-files", _FROM_OPENDRIVE, is_left_hand_opendrive, hint)
    if "," in setting:
        raise InputError(f"world.map: SUMO cannot open a path with a comma in it. Rename or move {path}.")
    if root == "net":
        check_bytes(path, MAX_BYTES)
        return Map(setting, path, [digest(path)])
    if root in _SCENARIO_ROOTS:
        return _scenario(path)
    is_trace = root in ("fcd-export", "gpx")
    remedy = "Give a trace as world.trace." if is_trace else "Give a .net.xml, .sumocfg, .osm or .xodr file."
    raise InputError(f"world.map: {path} is a <{root}> file, not a map. {remedy}")


def sumo_environment() -> dict[str, str]:
    """The environment in which the installed SUMO runs, whatever other SUMO or PROJ the machine has."""
    import sumo

    proj = str(Path(sumo.SUMO_HOME, "data", "proj"))  # libsumo would pick sumo-data's, which it cannot read
    return os.environ | {"SUMO_HOME": sumo.SUMO_HOME, "PROJ_DATA": proj, "PROJ_LIB": proj}


def complaint(output: str) -> str:
    """SUMO's errors in its output, as one line."""
    _, found, errors = output.partition("Error: ")
    lines = (errors if found else output).replace("Quitting (on error).", "").strip().splitlines()
    return " ".join(line.strip() for line in (lines[:4] if found else lines[-1:]))


def _run(program: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    environment = sumo_environment()
    command = [Path(environment["SUMO_HOME"], "bin", program), *arguments]
    return run_supervised(command, environment)


def _town() -> Path:
    path = cache.entry("town", _TOWN, ".net.xml")
    if not path.exists():
        with replacing(path) as draft:
            _run("netgenerate", *_TOWN.split(), "--output-file", draft).check_returncode()
    return path


def _check_cached(predicate: Callable[[Path], bool], path: Path) -> bool:
    """Return `predicate(path)`, which parses the whole file, from the cache if possible."""

    def evaluate_predicate() -> dict[str, Array]:
        check_bytes(path, MAX_BYTES)
        return {"result": np.array(predicate(path))}

    return bool(cache.cached("map-property", [predicate.__name__, digest(path)], evaluate_predicate)["result"])


def _convert_map(setting: str, input_option: str, options: str, is_left_hand: Callable[[Path], bool], hint: str) -> Map:
    path = Path(setting)
    options += " --lefthand" * _check_cached(is_left_hand, path)
    identity = [digest(path), options]
    network = cache.entry("network", identity, ".net.xml")
    if not network.exists():
        with tempfile.TemporaryDirectory(prefix="fleetlearn-") as directory, replacing(network) as draft:
            source = unpack(path, Path(directory, "map.xml"), MAX_BYTES)
            if input_option == "--opendrive-files" and "--lefthand" in options:
                swap_opendrive_sides(source)
            result = _run("netconvert", *options.split(), input_option, source, "--output-file", draft)
            if result.returncode or b"<edge " not in draft.read_bytes():
                cause = complaint(result.stderr) if result.returncode else "It has no road for cars."
                raise InputError(f"world.map: netconvert makes no network of {path}: {cause} {hint}")
    return Map(setting, network, identity)


def _has_demand(path: Path) -> bool:
    names: set[str] = set()
    with suppress(NotXmlError):  # SUMO reports the error
        visit_elements(path, lambda name, _attributes: names.add(name))
    return bool(names & _DEMAND_TAGS)


def _scenario(path: Path) -> Map:
    # SUMO spells the configuration out itself, with synonyms resolved and options in their sections.
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "saved.sumocfg")
        result = _run("sumo", "--configuration-file", path, "--save-configuration", saved)
        if result.returncode:
            raise InputError(f"world.map: SUMO cannot read {path}: {complaint(result.stderr)}")
        options = {
            option.tag: option.attrib["value"]
            for section in ElementTree.parse(saved).getroot()
            if section.tag in _TRAFFIC_SECTIONS
            for option in section
            if "output" not in option.tag
        }
    if "net-file" not in options:
        raise InputError(f"world.map: {path} names no network. Add a <net-file> to it.")
    identity: list[str] = []
    needed: list[Path] = []
    demand_files: list[Path] = []
    for name, value in options.items():
        if name.endswith(("-file", "-files")) or name == "load-state":
            files = [_listed_file(Path(folder), file) for file in value.split(",")]
            options[name] = ",".join(map(str, files))
            if name == "route-files":
                demand_files += files
            needed += (files := _with_includes(files, path))
            identity += map(digest, files)
            if name in ("additional-files", "load-state"):
                demand_files += [file for file in files if _check_cached(_has_demand, file)]
        else:
            identity.append(f"{name}={value}")
    if demand_files:
        options.setdefault("route-files", "")  # `TrafficSpec.scaled` scales the demand of scenarios with this option
    return Map(str(path), Path(options["net-file"]), identity, options, needed, demand_files)


def _listed_file(folder: Path, saved_name: str) -> Path:
    """SUMO trims the names in a list when it runs, but saves one that had a space before it as `folder/ name`."""
    path = Path(os.path.normpath(folder / unquote(saved_name).strip()))
    return path if path.exists() else Path(re.sub(r"/ +", "/", path.as_posix()))


def _with_includes(files: list[Path], named_in: Path) -> list[Path]:
    found = list(files)
    for file in found:
        if not file.is_file():
            raise InputError(f"world.map: {named_in} needs {file}, which does not exist.")
        check_bytes(file, MAX_BYTES)
        with suppress(NotXmlError):  # SUMO will say what is wrong with it, but would expand its entities
            root_name(file)
        with file.open("rb") as lines:
            names = [m for line in lines if b"<include" in line for m in re.findall(rb'href="([^"]+)"', line)]
        included = ((file.parent / os.fsdecode(name)).resolve() for name in names)
        found += [path for path in included if path not in found]
    return found

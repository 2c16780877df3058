"""Which of a trace table's columns holds what: by their usual names, or as the user lists them."""

import re
from collections.abc import Sequence
from pathlib import Path

from fleetlearn.errors import InputError, suggestion
from fleetlearn.tables.clock_formats import CLOCK_FORMATS
from fleetlearn.tables.layout import PARQUET, Layout, Row, check_distinct, opening_rows, places_in
from fleetlearn.tables.table import quoted
from fleetlearn.tables.times import SECONDS
from fleetlearn.tables.units import METRES, name_in

_WHO = "vehicle veh car taxi cab bus truck track object agent node device unit driver user actor"
_OTHER_IDS = "vehicle veh taxi cab vid vin plate licenseplate id trajid trajectoryid tripid node personid"
_TIMES = "timesteptime timestamp datetime time simtime simulationtime gpstime unixtime epoch utc t ts"
_TIMES += " unixtimestamp timestamputc datetimeutc timeutc recordedat recordedattime gpstimestamp"
_TIMES += " globaltime timestep step"
_COUNTERS = ("frame", "timestep", "step", "simstep", "simulationstep", "tick")
SPEED_UNITS = {"mps": 1, "ms": 1, "kmh": 1 / 3.6, "kph": 1 / 3.6, "kmph": 1 / 3.6, "mph": 0.44704}
SPEED_UNITS |= {"fts": 0.3048, "fps": 0.3048, "ftps": 0.3048, "cms": 0.01, "knots": 1852 / 3600, "kn": 1852 / 3600}
"""In m/s, as `name_in` spells them."""


def _with_units(names: Sequence[str], units: Sequence[str]) -> list[str]:
    return [name + unit.lower() for name in names for unit in ("", *units)]


def _axis(axis: str) -> list[str]:
    forms = "vehicle{} {} pos{} {}pos position{} {}position {}center {}coord {}coordinate location{} utm{} person{}"
    forms += " loc{} center{} local{} global{}"
    return _with_units([*forms.replace("{}", axis).split(), {"x": "easting", "y": "northing"}[axis]], list(METRES))


def _list_velocity_names(axis: str) -> list[str]:
    forms = "v{} {}velocity velocity{} vel{} {}vel speed{} {}speed"
    return _with_units(forms.replace("{}", axis).split(), list(SPEED_UNITS))


def _angle(*names: str) -> list[str]:
    return _with_units(
        [lead + name for lead in ("", "vehicle", "gps", "position", "location") for name in names], ["deg"]
    )


NAMES = {
    "id": [
        *(who + end for who in _WHO.split() for end in ("id", "num", "number", "no", "ref", "name")),
        *_OTHER_IDS.split(),
    ],
    "time": _with_units(_TIMES.split(), [*SECONDS, *CLOCK_FORMATS]),
    "frame": _with_units(_COUNTERS, ["s", "id", "no", "nr", "num", "number", "index", "idx", "count"]),
    "date": ["date", "gpsdate", "dateutc"],
    "x": _axis("x"),
    "y": _axis("y"),
    "lat": _angle("lat", "latitude"),
    "lon": _angle("lon", "longitude", "lng", "long"),
    "lat_lon": ["latlon", "latlng", "latlong"],
    "lon_lat": ["lonlat", "lnglat"],
    "speed": _with_units(
        ["vehiclespeed", "speed", "velocity", "vel", "vvel", "gpsspeed", "groundspeed", "spd", "v"], list(SPEED_UNITS)
    ),
    "vx": _list_velocity_names("x"),
    "vy": _list_velocity_names("y"),
    "type": [
        *("vehicletype", "agenttype", "objecttype", "actortype", "type", "class", "persontype", "typeid", "vtype"),
        *("objectclass", "vehicleclass", "vclass", "classname", "classification", "categoryname", "category", "label"),
    ],
    "tag": ["vehicletag", "tag", "persontag"],
    "lane": ["vehiclelane", "lane", "personlane"],
    "edge": ["vehicleedge", "edge", "personedge"],
}
"""In order of preference."""
_POSITIONS = (("lat", "lon"), ("lat_lon",), ("lon_lat",), ("x", "y"))
_LISTED = (
    *("id", "time", "frame", "date", "x", "y", "lat", "lon", "lat_lon", "lon_lat", "speed", "type", "-"),
    *(f"time_{unit}" for unit in ("s", "ms", "us", "ns", *CLOCK_FORMATS)),
    *(f"{axis}_{unit}" for unit in ("m", "ft") for axis in "xy"),
)
_SPEEDS = ("speed", "vx", "vy")
_OPTIONAL = ("type", "tag", "lane", "edge", *_SPEEDS)
_NGSIM_POSITIONS = ("localx", "localy", "globalx", "globaly")
_NGSIM_TITLES = {"globaltime", "totalframes", "vvel", "vlength", "vclass", "spaceheadway"}
_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,' \xa0]*([eE][-+]?\d+)?")
_HOW = (
    "Name its columns in order with --columns (in a scenario, world.columns), such as --columns id,time,lon,lat. "
    "The names are id, time, frame, x, y, x_ft, y_ft, lat, lon, lat_lon (both in one cell) and - (skip)."
)


def listed(columns: str | Sequence[str]) -> list[str]:
    """The names that `world.columns` gives."""
    text = columns if isinstance(columns, str) else ",".join(columns)
    names = re.split(r"\s*[,;]\s*|\s+", text.strip().lower())
    for name in names:
        if name not in _LISTED:
            raise InputError(f"--columns (world.columns): {name!r} is not a column. {suggestion(name, _LISTED)}")
    roles = [split_listed_name(name)[0] for name in names if name != "-"]
    used = sorted(role for role in roles if role not in ("id", "date", *_OPTIONAL))
    if len(set(roles)) < len(roles) or used not in [sorted(["time", *own]) for own in _POSITIONS]:
        raise InputError(
            f"--columns (world.columns) is {','.join(names)}. "
            "Name time or frame, and x,y or lat,lon or lat_lon, each once."
        )
    return names


def split_listed_name(name: str) -> tuple[str, str]:
    """Return the column and the unit that a name in `world.columns` gives, such as ("x", "ft")."""
    if name == "frame":
        return "time", "frame"
    column, _, unit = name.partition("_")
    return (column, unit) if column in ("time", "x", "y") else (name, "")


def is_ngsim_position(title: str, header: Sequence[str]) -> bool:
    """Return True if `title` is a position in an NGSIM table, which is in feet."""
    titles = set(map(name_in, header))
    has_ngsim_titles = titles & _NGSIM_TITLES or titles >= {"vehicleid", "frameid", "localx", "localy"}
    return name_in(title) in _NGSIM_POSITIONS and bool(has_ngsim_titles)


def layout_by_header(path: Path, needs_id: bool) -> Layout:
    best: tuple[Row, dict[str, int]] | None = None
    for row in opening_rows(path):
        places = places_in(row, NAMES)
        for substitute in ("date", "frame"):
            if "time" not in places and substitute in places:
                places["time"] = places.pop(substitute)
        position = next((own for own in _POSITIONS if places.keys() >= set(own)), ())
        # Any other column might be the one that tells vehicles apart.
        known = {index for name, index in places.items() if name not in _SPEEDS}
        has_only_known = len(known) == len(row.cells) and "label" not in map(name_in, row.cells)
        if position and "time" in places and ("id" in places or not needs_id or has_only_known):
            unused = {name for own in _POSITIONS for name in own} - set(position)
            layout = Layout.under(row, {name: place for name, place in places.items() if name not in unused})
            required = tuple(item for item in layout.places if item[0] not in ("frame", *_SPEEDS))
            check_distinct(path, layout._replace(places=required))
            return layout
        if best is None or (len(places), len(row.cells) > 2) > (len(best[1]), len(best[0].cells) > 2):
            best = row, places
    if best is None:
        raise InputError(
            f"{path} holds no table, and is not SUMO FCD or ns-2 movement. Give rows of id, time and position."
        )
    row, places = best
    lacking = [name for name in ("id", "time") if name not in places]
    lacking += ["position"] * (not any(places.keys() >= set(own) for own in _POSITIONS))
    raise InputError(
        f"{path}: no header names the {' or '.join(lacking)} in the row {quoted(' | '.join(row.cells))}. " + _HOW
    )


def layout_by_list(path: Path, names: list[str]) -> Layout:
    """The rows begin at the first that has numbers where `names` expects them."""
    places = {split_listed_name(name)[0]: place for place, name in enumerate(names) if name != "-"}
    above: dict[str, Row] = {}
    for row in opening_rows(path):
        if len(row.cells) >= len(names) and row.separator == PARQUET:
            return _with_header(row, places)
        if len(row.cells) >= len(names) and all(_fits(name, row.cells[place]) for name, place in places.items()):
            header = above.get(row.separator)
            if header and len(header.cells) == len(row.cells):
                titles = [header.cells[place] for place in places.values()]
                if any(map(_NUMBER.fullmatch, titles)):
                    row = header  # a row with a fault, which is not to be passed over
                elif all(titles):
                    return _with_header(header, places)
            return Layout(row.separator, row.line - 1, (), tuple(places.items()), len(row.cells))
        above[row.separator] = row
    widest = max(above.values(), key=lambda row: len(row.cells), default=None)
    raise InputError(
        f"{path}: no row fits the columns {','.join(names)}"
        + (f". One has {len(widest.cells)} cells: {quoted(' | '.join(widest.cells))}. " if widest else ". ")
        + _HOW
    )


def _with_header(header: Row, places: dict[str, int]) -> Layout:
    """The header still supplies the types and speeds."""
    signs = {name: NAMES[name] for name in _OPTIONAL}
    return Layout.under(header, places_in(header, signs) | places)


def _fits(name: str, cell: str) -> bool:
    if name in ("x", "y", "lat", "lon"):
        return bool(_NUMBER.fullmatch(cell))
    return name in ("id", *_OPTIONAL) or bool(re.search(r"\d.{4}" if name == "date" else r"\d", cell))


def unit_after(title: str, name: str, units: Sequence[str]) -> str:
    """The unit that ends a title such as `timestamp_ms`, or nothing."""
    whole = name_in(title)
    stems = _TIMES.split() if name == "time" else NAMES[name]
    ends = [unit for unit in units if whole.endswith(unit) and whole.removesuffix(unit) in stems]
    ends = [] if whole in NAMES["frame"] else ends  # the s in "steps" is no unit
    last_word = re.split(r"[\W_]", title.lower())[-1]
    return last_word if last_word in units and last_word != whole else next(iter(ends), "")

"""The `[world]` table of a scenario."""

from typing import Literal

from pydantic import Field

from fleetlearn.settings import Settings
from fleetlearn.world.outages import Outage

MAX_VEHICLES = 10_000
VEHICLES_ON_A_MAP = 32


class WorldSettings(Settings):
    map: str = Field("town", description='"town" (1 km², built in), or a .net.xml, .sumocfg, .osm or .xodr file')
    trace: str | None = Field(None, description="A file or folder of recorded movement, in place of the map")
    columns: str | list[str] | None = Field(
        None,
        description="The trace table's columns in order, where no header names them: id, time, frame, x, y, "
        "x_ft, y_ft, lat, lon, lat_lon (both in one cell) and - (skip), among others",
    )
    frame_rate_hz: float | None = Field(
        None,
        ge=1e-3,
        le=1e5,
        description="Rate of the trace table's frame numbers. Unset, it is inferred from a speed column",
    )
    vehicles: int | None = Field(
        None,
        ge=1,
        le=MAX_VEHICLES,
        description="How many vehicles learn. Unset, it is 32 on a map and all of a trace's; "
        "of a trace's, those that stay longest are taken",
    )
    cars: int = Field(50, ge=0, le=10_000, description="Other cars; a .sumocfg brings its own instead")
    pedestrians: int = Field(250, ge=0, le=10_000, description="People on the sidewalks; likewise")
    start_s: float = Field(
        0, ge=0, le=4e8, description="Seconds of traffic, or of a trace from its first vehicle, to skip"
    )
    rsus: int | str = Field(
        0,
        description="Roadside units, for methods that use them: a count to spread over the map's junctions, "
        "or a CSV file with the columns x and y, or lat and lon",
    )
    corridor_share: float = Field(
        0, ge=0, le=1, description="Share of a count of units that stand along the longest roads, between junctions"
    )
    learners: Literal["vehicles", "rsus"] = Field(
        "vehicles", description="Who holds data and learns. With rsus, vehicles take no part"
    )
    outages: list[Outage] = Field(
        [],
        max_length=10_000,
        description="Units and wires that fail and return, each as {units = [0, 1], links = [[2, 3]], "
        "start_s = 100, end_s = 200}",
    )

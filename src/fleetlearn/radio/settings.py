"""The `[radio]` table of a scenario."""

from pydantic import Field

from fleetlearn.settings import Settings


class RadioSettings(Settings):
    bandwidth_mbps: float = Field(31, ge=0.001, le=100_000, description="Bit rate of each node's radio")
    range_m: float = Field(500, gt=0, le=1e6, description="Distance beyond which nothing is heard")
    loss: str | list[list[float]] = Field(
        "urban",
        description='Packet loss by distance: "none", "urban", "highway", a CSV file with the columns '
        "distance_m and loss, or a list of [metres, loss] pairs",
    )
    link_model: str | None = Field(
        None, description='"file.py:name" of a function that gives rate and loss from positions and times, in its place'
    )
    retries: int = Field(3, ge=0, le=32, description="Retransmissions of a packet before its whole transfer fails")
    packet_bytes: int = Field(1500, ge=64, le=65_535, description="Size of one packet")
    shared_channel: bool = Field(False, description="Whether transfers within range of each other divide the airtime")
    model_mb: float | None = Field(
        None,
        ge=0,
        le=1e6,
        description="Size charged on air for a whole model; 0 charges its real size. Unset, it is 52 for the "
        "built-in driving model and 0 for any other",
    )
    sample_kb: float | None = Field(
        None, ge=0, le=1e6, description="Likewise for one shared sample. Unset, it is 4 or 0"
    )
    backhaul: str | list[list[int]] = Field(
        "full",
        description='Wires among roadside units, which are numbered from 0: "none", "ring", "full", a list of '
        "[unit, unit] pairs, or a CSV file with the columns from and to",
    )
    backhaul_mbps: float = Field(1000, ge=0.001, le=1e7, description="Bit rate of each wire")
    cellular_up_mbps: float = Field(10, ge=0.001, le=1e7, description="Bit rate from each node to a method's cloud")
    cellular_down_mbps: float = Field(50, ge=0.001, le=1e7, description="Bit rate back")
    cellular_delay_s: float = Field(0.05, ge=0.001, le=1e4, description="Time that each such message takes besides")

"""Reading GPX tracks with gpxpy."""

from collections import Counter
from datetime import UTC
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import gpxpy
import numpy as np
from gpxpy.gpx import GPXException, GPXTrack

from fleetlearn.arrays import Array
from fleetlearn.content import pieces
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress
from fleetlearn.world.traces.fixes import Fixes, check_size
from fleetlearn.world.xml import check_whole

MAX_BYTES = 200_000_000


def read_gpx(path: Path, files: list[Path], progress: Progress) -> Fixes:
    """Each track is a vehicle. In a directory, the tracks of a file are one vehicle unless they overlap in time."""
    vehicles: dict[str, Array] = {}
    dropped: Counter[str] = Counter()
    for file_index, file in enumerate(files):
        progress(f"reading {path.name}", file_index / len(files))
        relative_path = file.relative_to(path).as_posix() if path.is_dir() else file.name
        stem = Path(relative_path.removesuffix(".gz")).with_suffix("").as_posix()
        tracks = []
        for track in _parse_tracks(file):
            points = _collect_points(track)
            dropped["points without a time"] += track.get_points_no() - len(points)
            if len(points):
                tracks.append((track.name, points))
        spans = sorted((points[:, 0].min(), points[:, 0].max()) for _, points in tracks)
        if path.is_dir() and tracks and all(first[1] <= second[0] for first, second in pairwise(spans)):
            tracks = [(None, np.concatenate([points for _, points in tracks]))]
        for track_name, points in tracks:
            name = track_name or stem
            vehicles[f"{name}#{len(vehicles)}" if name in vehicles else name] = points
    if not vehicles:
        raise InputError(f"{path} has no <trkpt> with an ISO 8601 <time>. Export a recorded track, not a route.")
    counts = [len(points) for points in vehicles.values()]
    check_size(path, sum(counts), len(counts))
    time_s, lon, lat = np.concatenate(list(vehicles.values())).T
    vehicle = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return Fixes("GPX", list(vehicles), vehicle, time_s, lon, lat, in_degrees=True, dropped=dropped)


def _parse_tracks(path: Path) -> list[GPXTrack]:
    content = b"".join(pieces(path, most_bytes=MAX_BYTES))
    check_whole(path)
    try:
        # gpxpy assumes UTF-8, whereas the XML parser applies the declared encoding.
        root = ElementTree.fromstring(content.lstrip())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
        return gpxpy.parse(ElementTree.tostring(root, "unicode")).tracks
    except (GPXException, ElementTree.ParseError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid GPX ({str(error)!r:.200}). Export it again.") from error


def _collect_points(track: GPXTrack) -> Array:
    """Return rows of Unix time, longitude and latitude. GPX times without an offset are in UTC."""
    rows = [
        (point.time.replace(tzinfo=point.time.tzinfo or UTC).timestamp(), point.longitude, point.latitude)
        for segment in track.segments
        for point in segment.points
        if point.time
    ]
    return np.array(rows, float).reshape(-1, 3)

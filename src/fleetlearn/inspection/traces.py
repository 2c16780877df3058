"""Looking into a trace."""

from pathlib import Path
from typing import Any

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.inspection import pictures
from fleetlearn.inspection.contacts import WINDOW_S, Contacts, Crowd, find_contacts
from fleetlearn.inspection.findings import Findings, length, period
from fleetlearn.progress import Progress
from fleetlearn.radio.settings import RadioSettings
from fleetlearn.world.trace import presence
from fleetlearn.world.traces.recording import Recording, open_trace

_DRAWN_FIXES, _DRAWN_STEPS, _COLOURS = 60_000, 600, 6


def inspect_trace(
    path: Path, columns: str | list[str] | None, frame_rate_hz: float | None, radio: RadioSettings, progress: Progress
) -> Findings:
    recording = open_trace(path, columns, progress, frame_rate_hz)
    facts = recording.facts
    spans = presence(recording, 0, int(facts.length_s) + 1)
    if not len(spans):
        raise InputError(f"{path}: no vehicle is present for a whole second. Give a longer stretch.")
    crowd = Crowd.of(spans)
    window_s = min(WINDOW_S, int(crowd.seconds[-1]))
    busiest_s = crowd.busiest(window_s)
    at_start, at_busiest = crowd.mean(np.array([0, busiest_s]), window_s).tolist()
    contacts = find_contacts(recording, crowd, radio.range_m)
    transfer_s = 8 * (radio.model_mb or 0) / radio.bandwidth_mbps
    values: dict[str, Any] = {
        "kind": "trace",
        "format": facts.format,
        "vehicles": facts.vehicles,
        "fixes": len(recording.x),
        "duration_s": facts.duration_s,
        "usable_s": facts.length_s,
        "period_s": facts.period_s or None,
        "coordinates": "degrees" if facts.projection else "metres",
        "width_m": round(float(np.ptp(recording.x)), 2),
        "height_m": round(float(np.ptp(recording.y)), 2),
        "median_speed_mps": facts.median_speed_mps,
        "median_moving_speed_mps": facts.moving_speed_mps,
        "dropped": facts.dropped,
        "gaps": facts.gaps,
        "teleports": facts.teleports,
        "most_present": int(crowd.present.max()),
        "busiest": {"start_s": busiest_s, "length_s": window_s, "mean_present": round(at_busiest, 2)},
        "contacts": _contact_values(contacts, radio, transfer_s),
        "notes": facts.notices(),
    }
    rows = {
        "trace": facts.format,
        "vehicles": f"{facts.vehicles:,}, and at most {values['most_present']:,} at once",
        "fixes": f"{values['fixes']:,}" + f", usually {period(facts.period_s)} apart" * bool(facts.period_s),
        "duration": period(facts.duration_s)
        + f"; a run can use {period(facts.length_s)}" * (abs(facts.length_s - facts.duration_s) >= 1),
        "extent": f"{length(values['width_m'])} by {length(values['height_m'])}, from {values['coordinates']}",
        "median speed": f"{facts.median_speed_mps:.1f} m/s, and {facts.moving_speed_mps:.1f} m/s when moving",
        "absences": f"{facts.gaps:,} across gaps and {facts.teleports:,} across teleports",
        f"first {window_s:,} s": f"{at_start:,.1f} vehicles on average",
    }
    if busiest_s:
        rows[f"busiest {window_s:,} s"] = f"{at_busiest:,.1f} vehicles on average, with --set world.start_s={busiest_s}"
    charts = [_tracks(recording, spans), _crowd_chart(crowd, busiest_s), _speed_chart(recording)]
    charts += [_contact_chart(contacts.durations_s, transfer_s)] if len(contacts.durations_s) else []
    return Findings(values, rows | _contact_rows(values["contacts"]), facts.notices(), charts)


def _contact_values(contacts: Contacts, radio: RadioSettings, transfer_s: float) -> dict[str, Any]:
    durations_s = contacts.durations_s
    values = {
        "count": len(durations_s),
        **{name: getattr(contacts, name) for name in ("start_s", "length_s", "vehicles", "is_sample")},
        **radio.model_dump(include={"range_m", "bandwidth_mbps", "model_mb"}),
        "transfer_s": round(transfer_s, 3),
    }
    names = ("p10_s", "median_s", "p90_s", "share_long_enough", "share_long_enough_to_swap")
    if not len(durations_s):
        return values | dict.fromkeys(names)
    shares = [(durations_s >= needed_s).mean() for needed_s in (transfer_s, 2 * transfer_s)]
    figures = np.round([*np.quantile(durations_s, (0.1, 0.5, 0.9)), *shares], 4)
    return values | dict(zip(names, figures.tolist(), strict=True))


def _contact_rows(own: dict[str, Any]) -> dict[str, str]:
    among = f", among {own['vehicles']:,} vehicles taken at random" * own["is_sample"]
    end_s = own["start_s"] + own["length_s"]
    rows = {"contacts": f"{own['count']:,} within {own['range_m']:g} m, from {own['start_s']:,} to {end_s:,} s{among}"}
    if own["count"]:
        rows["they last"] = (
            f"a median of {own['median_s']:,.0f} s; 80% from {own['p10_s']:,.0f} to {own['p90_s']:,.0f} s"
        )
        rows["long enough"] = (
            f"{own['share_long_enough']:.0%} to send {own['model_mb']:g} MB at {own['bandwidth_mbps']:g} Mbit/s "
            f"({period(own['transfer_s'])} with no loss), and {own['share_long_enough_to_swap']:.0%} to swap"
        )
    return rows


def _tracks(recording: Recording, spans: Array) -> dict[str, Any]:
    """Random drives, each thinned, until the page has its fill."""
    spans = np.random.default_rng(0).permutation(spans)
    sizes = np.minimum(spans[:, 4] - spans[:, 3] + 1, _DRAWN_STEPS)
    drawn = spans[sizes.cumsum() <= _DRAWN_FIXES]
    layers: list[list[Array]] = [[] for _ in range(_COLOURS)]
    for (vehicle, _, _, first, last), size in zip(drawn.tolist(), sizes.tolist(), strict=False):
        fixes = np.linspace(first, last, size).round().astype(int)
        layers[vehicle % _COLOURS].append(np.column_stack([recording.x[fixes], recording.y[fixes]]))
    note = f"{len(drawn):,} of {len(spans):,} unbroken drives." * (len(drawn) < len(spans))
    return pictures.plan_view("Tracks", layers, note)


def _crowd_chart(crowd: Crowd, busiest_s: int) -> dict[str, Any]:
    step_s = -(-crowd.seconds[-1] // _DRAWN_STEPS)
    starts_s = np.arange(0, max(1, crowd.seconds[-1] - step_s + 1), step_s)
    titles = ("time, as world.start_s counts it (s)", "vehicles")
    note = "The busiest stretch starts at the dotted line." * bool(busiest_s)
    return pictures.curve("Vehicles present", starts_s, crowd.mean(starts_s, step_s), titles, busiest_s or None, note)


def _speed_chart(recording: Recording) -> dict[str, Any]:
    legs = np.flatnonzero(recording.is_leg)
    legs = legs[:: len(legs) // _DRAWN_FIXES + 1]
    time_s, x, y = (column[legs + 1] - column[legs] for column in (recording.time_s, recording.x, recording.y))
    speed_mps = np.hypot(x, y) / time_s
    counts, edges = np.histogram(speed_mps, 30, (0, max(0.1, np.quantile(speed_mps, 0.999))))
    middles = ((edges[1:] + edges[:-1]) / 2).tolist()
    return pictures.bars("Speeds", middles, 100 * counts / len(legs), ("speed between fixes (m/s)", "share (%)"))


def _contact_chart(durations_s: Array, transfer_s: float) -> dict[str, Any]:
    at_least_s = np.linspace(0, 1.05 * max(np.quantile(durations_s, 0.95), transfer_s), _DRAWN_STEPS)
    shares = 100 - 100 * np.sort(durations_s).searchsorted(at_least_s) / len(durations_s)
    titles = ("duration (s)", "contacts at least this long (%)")
    return pictures.curve("Contacts", at_least_s, shares, titles, transfer_s, "The dotted line is one model's airtime.")

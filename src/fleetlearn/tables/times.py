"""A table's `time` column, with its `date` column if it has one, as seconds."""

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.tables.dates import UnclearError, surroundings
from fleetlearn.tables.numbers import is_missing
from fleetlearn.tables.table import Table

SECONDS = {"s": 1, "sec": 1, "secs": 1, "seconds": 1, "ms": 1e-3, "millis": 1e-3, "milliseconds": 1e-3, "us": 1e-6}
SECONDS |= {"µs": 1e-6, "ns": 1e-9, "min": 60, "minutes": 60, "h": 3600, "hours": 3600, "UTC": 1, "GMT": 1}
MAX_DATES = 20_000
_CLOCK = r"^(.*?)(\d{1,3}):([0-5]\d)(?::((?:[0-5]\d|60)(?:[.,]\d+)?))?([^:\d].*)?$"
_COMPACT = r"^((?:19|20)\d\d[01]\d[0-3]\d)[T ]?([0-2]\d)([0-5]\d)([0-5]\d)(\D.*)?$"
_BARE_DATE = r"^\d{1,4}[-/.](\d\d?|[A-Za-z]{3})[-/.]\d{1,4}$"


def has_clocks(table: Table) -> bool:
    """Whether its first time is spelled as a time of day, and not as a number."""
    found = table.database.execute(
        f"SELECT contains(time, ':') OR regexp_matches(time, ?) FROM cells WHERE NOT {is_missing('time')} LIMIT 1",
        [f"{_COMPACT}|{_BARE_DATE}"],
    ).fetchall()
    return bool(found and found[0][0])


def since_1970_s(numbers: Array) -> Array:
    """Counts too large to be seconds are those of milli-, micro- or nanoseconds since 1970."""
    known = numbers[np.isfinite(numbers)]
    size = np.median(known) if len(known) else 0
    return numbers / (1e9 if size > 1e17 else 1e6 if size > 1e14 else 1e3 if size > 1e11 else 1)


def read_clocks(table: Table) -> tuple[Array, bool]:
    """Each row's seconds, or NaN where it has none, and whether they come with dates."""
    text, missing = "time", is_missing("time")
    if "date" in table.places:
        missing += f" OR {is_missing('date')}"
        # A spreadsheet may give a date a time of 0:00, and a time may bring its own date.
        text = r"""if(regexp_matches(time, '^\d+:'), regexp_replace(date, '[T ]0?0:00.*', '') || ' ' || time, time)"""
    table.database.execute(
        rf"""CREATE OR REPLACE TABLE cells AS SELECT * EXCLUDE (part), part.h = '' AS is_bad,
            if(is_timeless, '', part.before || chr(10) || part.after) AS around, try_cast(part.h AS SMALLINT) AS hour,
            try_cast(part.m AS INTEGER) * 60 + coalesce(try_cast(replace(part.s, ',', '.') AS DOUBLE), 0) AS within_s
        FROM (SELECT *, {missing} AS is_timeless, regexp_extract(
            if(contains(time, ':'), {text}, regexp_replace(time, '{_COMPACT}', '\1 \2:\3:\4\5')),
            '{_CLOCK}', ['before', 'h', 'm', 's', 'after']) AS part FROM cells)"""
    )
    if (row := table.first("is_bad AND NOT is_timeless AND NOT regexp_full_match(time, ?)", _BARE_DATE)) is not None:
        raise table.bad_cell(row, "time", "which is not a time as the rows before it are. Write all in one way.")
    # Spreadsheets and R write midnight as the date alone.
    table.database.execute(
        "UPDATE cells SET around = time || chr(10), hour = 0, within_s = 0 WHERE is_bad AND NOT is_timeless"
    )
    labels, codes = table.labels("around")
    known = np.flatnonzero([bool(label) for label in labels])
    added_s, is_twelve_hour = np.full(len(labels), np.nan), np.zeros(len(labels), bool)
    try:
        if len(known) > MAX_DATES:
            raise UnclearError(MAX_DATES, f"one of over {MAX_DATES:,} dates. Give a shorter stretch.")
        texts = [labels[code].partition("\n")[::2] for code in known]
        added_s[known], is_twelve_hour[known], has_dates = surroundings(texts)
    except UnclearError as error:
        row = int(np.argmax(codes == known[error.place]))
        raise table.bad_cell(row, "date" if "date" in table.places else "time", str(error)) from error
    hour = table.values("coalesce(hour, 0)::INTEGER")
    hour = np.where(is_twelve_hour[codes], hour % 12, hour)
    return added_s[codes] + hour * 3600 + table.values("coalesce(within_s, 0)"), has_dates

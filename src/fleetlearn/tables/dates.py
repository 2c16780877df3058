"""What stands around a time of day: a date, AM or PM, and an offset from UTC."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

DAY_S = 86_400
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b", re.IGNORECASE)
_SUFFIX = re.compile(
    r"(?P<half>[ap]\.?m\.?)? *(?P<zone>[a-z]{1,4})? *(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
    r" *(?:utc|\[.*\])? *(?P<year>\d{4})?",
    re.IGNORECASE,
)
_ORDERS = ("%Y %m %d", "%Y%m%d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
_WITH_MONTH_NAMES = [
    order.replace("%m", month) for order in ("%d %m %Y", "%m %d %Y", "%Y %m %d", "%d %m %y") for month in ("%b", "%B")
]


class UnclearError(ValueError):
    """The rest of a sentence about the text at this place in a list."""

    def __init__(self, place: int, what: str) -> None:
        super().__init__(what)
        self.place = place


def surroundings(texts: Sequence[tuple[str, str]]) -> tuple[list[float], list[bool], bool]:
    """The seconds that each pair of texts around a clock adds, whether it has AM or PM, and whether any has a date."""
    added_s, twelve_hours, dates, zones = [], [], [], set()
    for place, (before, after) in enumerate(texts):
        if not (suffix := _SUFFIX.fullmatch(after.strip())):
            raise UnclearError(place, "which is not a time. Write it as seconds, or as 2024-02-01 13:05:00.")
        zone = (suffix["zone"] or "").lower()
        zones.add("known" if suffix["sign"] or zone in ("utc", "gmt", "z") else zone)
        if len(zones) > 1:
            raise UnclearError(place, "whose zone is not that of earlier rows. Write zones as offsets, such as +01:00.")
        offset_s = (int(suffix["hours"] or 0) * 60 + int(suffix["minutes"] or 0)) * 60
        half = (suffix["half"] or "").lower()
        added_s.append((offset_s if suffix["sign"] == "-" else -offset_s) + 43_200.0 * half.startswith("p"))
        twelve_hours.append(bool(half))
        dates.append(f"{before} {suffix['year'] or ''}".strip())
    if all(re.fullmatch(r"(\d{1,5}(:| days?,?))?", date) for date in dates):  # as SUMO and pandas count days
        days = [int(re.sub(r"\D", "", date) or 0) for date in dates]
    else:
        days = _days(dates)
    return [day * DAY_S + added for day, added in zip(days, added_s, strict=True)], twelve_hours, any(dates)


def _days(dates: list[str]) -> list[int]:
    """Days since 1970, by the one order of day, month and year that fits all. Only differences matter."""
    orders = [*_ORDERS, *_WITH_MONTH_NAMES]
    if all(re.match(r"\d\d?\.\d", date) for date in dates):
        orders = ["%d %m %Y", "%d %m %y"]  # nobody writes the month first with dots
    readings: dict[str, list[int]] = {order: [] for order in orders}
    for place, date in enumerate(dates):
        words = " ".join(re.findall(r"\d+|[^\W\d_]{3,}", _WEEKDAY.sub("", date)))
        for order, days in readings.items():
            with suppress(ValueError):
                if order != "%Y%m%d" or len(words) == 8:
                    days.append((datetime.strptime(words, order) - datetime(1970, 1, 1)).days)
        readings = {order: days for order, days in readings.items() if len(days) > place}
        if not readings:
            raise UnclearError(place, "whose date is none, or unlike those before it. Write dates as 2024-02-01.")
    first, *others = readings.values()
    for place in range(len(dates)):
        if any(days[place] - days[0] != first[place] - first[0] for days in others):
            raise UnclearError(place, "whose date may have the day or the month first. Write dates as 2024-02-01.")
    return first

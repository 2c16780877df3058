"""A compiled scanner for whole timesteps of floating car data. It declines all that is not plain."""

from typing import NamedTuple

import numpy as np
from numba import njit

from fleetlearn.arrays import Array

_OPEN, _CLOSE, _SLASH, _EQUALS, _QUOTE, _AMPERSAND, _SPACE, _LINE_FEED = b'<>/="& \n'
_MINUS, _POINT, _ZERO, _NINE, _A, _X, _Y = b"-.09axy"
_TIMESTEP, _VEHICLE, _PERSON, _ID, _TIME = (
    np.frombuffer(word, np.uint8) for word in (b"timestep", b"vehicle", b"person", b"id", b"time")
)
_EXACT_DIGITS = 15  # so that one division rounds as `float` does
_POWERS = 10.0 ** np.arange(_EXACT_DIGITS + 1)
_SHORTEST_TAG = len('<person id=""/>')


class Scanned(NamedTuple):
    times: list[str]
    names: list[str]
    persons: list[str]
    step: Array
    """For each fix, its place in `times`."""
    vehicle: Array
    """Likewise in `names`."""
    x: Array
    y: Array
    lines: int


def scan(run: bytes) -> Scanned | None:
    text, most = np.frombuffer(run, np.uint8), len(run) // _SHORTEST_TAG + 1
    spans, step, xy = np.empty((3, most, 2), np.int32), np.empty(most, np.int32), np.empty((2, most))
    counts = np.zeros(3, np.int64)
    if not run.endswith(b">") or (lines := _scan(text, spans, counts, step, xy)) < 0:
        return None
    times, vehicles, persons = (own[:count] for own, count in zip(spans, counts, strict=True))
    (names, vehicle), (person_names, _) = _distinct(text, vehicles), _distinct(text, persons)
    try:
        texts = [[run[first:end].decode() for first, end in own.tolist()] for own in (times, names, person_names)]
    except UnicodeDecodeError:
        return None
    fixes = len(vehicle)
    return Scanned(texts[0], texts[1], texts[2], step[:fixes], vehicle, xy[0, :fixes], xy[1, :fixes], lines)


@njit(cache=True)
def _scan(text: Array, spans: Array, counts: Array, step: Array, xy: Array) -> int:
    """Note the spans of times, vehicles' ids and persons' ids, and each fix. Give the count of lines, or -1.

    The text ends in `>`, at which each loop over a tag stops.
    """
    at, lines, is_in_step = 0, 0, False
    while at < len(text):
        if text[at] <= _SPACE:
            lines += text[at] == _LINE_FEED
            at += 1
            continue
        if text[at] != _OPEN:
            return -1
        is_end = text[at + 1] == _SLASH
        first = at = at + 1 + is_end
        while text[at] >= _A:
            at += 1
        kind = -1
        if _is(text, first, at, _VEHICLE):
            kind = 1
        elif _is(text, first, at, _TIMESTEP):
            kind = 0
        elif _is(text, first, at, _PERSON):
            kind = 2
        if is_end:
            if kind != 0 or not is_in_step or text[at] != _CLOSE:
                return -1
            at, is_in_step = at + 1, False
            continue
        if at == first or is_in_step == (kind == 0):
            return -1
        x, y, label, label_end = np.nan, np.nan, -1, -1
        while text[at] == _SPACE:
            key = at = at + 1
            while text[at] > _CLOSE or _MINUS <= text[at] <= _POINT or _ZERO <= text[at] <= _NINE:
                at += 1
            if at == key:
                continue
            if text[at] != _EQUALS or text[at + 1] != _QUOTE:
                return -1
            key_end, at = at, at + 2
            while text[at] != _QUOTE:
                if text[at] == _CLOSE or text[at] == _OPEN or text[at] < _SPACE:
                    return -1
                at += 1
            if key_end - key == 1 and text[key] == _X:
                x = _number(text, key_end + 2, at)
            elif key_end - key == 1 and text[key] == _Y:
                y = _number(text, key_end + 2, at)
            elif _is(text, key, key_end, _TIME) if kind == 0 else _is(text, key, key_end, _ID):
                label, label_end = key_end + 2, at
            at += 1
        is_empty = text[at] == _SLASH
        at += is_empty
        if text[at] != _CLOSE or not (is_empty or kind == 0):
            return -1
        at += 1
        if kind < 0:
            continue
        for place in range(label, label_end):
            if text[place] == _AMPERSAND:
                return -1
        if label < 0 or (kind == 1 and np.isnan(x + y)):
            return -1
        row = counts[kind]
        spans[kind, row, 0], spans[kind, row, 1], counts[kind] = label, label_end, row + 1
        if kind == 0:
            is_in_step = not is_empty
        elif kind == 1:
            step[row], xy[0, row], xy[1, row] = counts[0] - 1, x, y
    return -1 if is_in_step else lines


@njit(cache=True)
def _is(text: Array, first: int, end: int, word: Array) -> bool:
    if end - first != len(word):
        return False
    matched = 0
    while matched < len(word) and text[first + matched] == word[matched]:
        matched += 1
    return matched == len(word)


@njit(cache=True)
def _number(text: Array, first: int, end: int) -> float:
    """NaN unless it is a short decimal."""
    is_negative = text[first] == _MINUS
    whole, digits, point = 0, 0, -1
    for at in range(first + is_negative, end):
        if _ZERO <= text[at] <= _NINE and digits < _EXACT_DIGITS:
            whole, digits = whole * 10 + int(text[at]) - _ZERO, digits + 1
        elif text[at] == _POINT and point < 0:
            point = digits
        else:
            return np.nan
    if not digits:
        return np.nan
    return float((-whole if is_negative else whole) / _POWERS[0 if point < 0 else digits - point])


@njit(cache=True)
def _distinct(text: Array, spans: Array) -> tuple[Array, Array]:
    """The span of each distinct text where it first appears, and each span's place among those."""
    slots = np.full(2 * len(spans) + 1, -1, np.int32)
    found, codes, count = np.empty_like(spans), np.empty(len(spans), np.int32), 0
    for row in range(len(spans)):
        first, end, slot = spans[row, 0], spans[row, 1], 0
        for at in range(first, end):
            slot = ((slot ^ int(text[at])) * 16_777_619) & 0xFFFF_FFFF
        slot %= len(slots)
        while slots[slot] >= 0 and not _is(text, found[slots[slot], 0], found[slots[slot], 1], text[first:end]):
            slot = (slot + 1) % len(slots)
        if slots[slot] < 0:
            slots[slot], found[count, 0], found[count, 1] = count, first, end
            count += 1
        codes[row] = slots[slot]
    return found[:count], codes

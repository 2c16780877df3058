"""Numbers as a table spells them, with a decimal point or comma and perhaps marks between thousands."""

import math
import re
from collections.abc import Iterable

_SPACED = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(?!\d))")
IN_DOUBT = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")


class Numerals:
    """A cell such as 1,250 is read only where the table's other cells show what its mark means."""

    def __init__(self, cells: Iterable[tuple[str, bool]], separator: str) -> None:
        """Each cell comes with whether it is known to be below a thousand."""
        self._point_is_usual = separator != ";"  # which is what spreadsheets with decimal commas write
        self._decimal: set[str] = set()
        self._thousands: set[str] = set()
        for cell, is_small in cells:
            if not (marks := {mark for mark in ".," if mark in cell}) or (IN_DOUBT.fullmatch(cell) and not is_small):
                continue
            if not is_small and (grouped := _GROUPED.fullmatch(cell)):
                self._thousands.add(grouped[1])
                self._decimal |= marks - {grouped[1]}
            else:
                self._decimal |= marks

    def read(self, cell: str) -> float:
        """Raise `ValueError`, with the rest of a sentence about the cell, unless it is one finite number."""
        text = _SPACED.sub("", cell).replace("\u2212", "-")
        if grouped := _GROUPED.fullmatch(text):
            mark = grouped[1]
            if not IN_DOUBT.fullmatch(text) or self._groups_thousands(mark):
                text = text.replace(mark, "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            raise ValueError("which is not a number. Write one as 1250.5 is written.") from None
        if not math.isfinite(value):
            raise ValueError("which is not finite. Write a plain number, such as 1250.5.")
        return value

    def _groups_thousands(self, mark: str) -> bool:
        other = "," if mark == "." else "."
        if mark in self._thousands and mark not in self._decimal:
            return True
        is_plain_point = mark == "." and self._point_is_usual and other not in self._decimal
        if mark not in self._thousands and (mark in self._decimal or other in self._thousands or is_plain_point):
            return False
        raise ValueError("which may have decimals or thousands. Write it as 1250 or as 1.2500.")

"""The header of a table of labelled samples."""

import re
from pathlib import Path

from fleetlearn.tables.layout import Row, opening_rows
from fleetlearn.tables.units import name_in

_LABEL_NAMES = ("label", "labels", "class", "classlabel", "classname", "classid", "target")
_NUMBER = re.compile(r"[-+]?[\d.,]+")


def find_label_columns(header: Row) -> list[int]:
    """Return the indices of the columns that are named as labels. `y` counts only where there is no other."""
    names = list(map(name_in, header.cells))
    indices = [index for index, name in enumerate(names) if name in _LABEL_NAMES]
    return indices or [index for index, name in enumerate(names) if name == "y"]


def find_header(path: Path) -> Row | None:
    """Return the widest of the first rows that names a label column, and is neither a title nor a sample."""
    headers, max_cell_counts = [], dict[str, int]()
    for row in opening_rows(path):
        cell_count, max_cell_count = sum(map(bool, row.cells)), max_cell_counts.get(row.separator, 0)
        is_sample = max_cell_count >= max(2, cell_count - 1) and any(map(_NUMBER.fullmatch, row.cells))
        if cell_count > 1 and not is_sample and find_label_columns(row):
            headers.append(row)
        max_cell_counts[row.separator] = max(cell_count, max_cell_count)
    return max(headers, key=lambda row: (row.separator != " ", sum(map(bool, row.cells))), default=None)

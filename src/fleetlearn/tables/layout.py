"""Where a table's rows begin, what separates their cells, and which cell holds what."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fleetlearn.content import head, whole_lines
from fleetlearn.errors import InputError
from fleetlearn.tables.database import parquet_titles
from fleetlearn.tables.units import name_in

MAX_TITLE_LINES, MAX_COLUMNS = 200, 1000
PARQUET = "parquet"
_SEPARATORS = (",", ";", "\t", "|", " ")


class Row(NamedTuple):
    separator: str
    """A space stands for any run of blanks, and `PARQUET` for that format."""
    line: int
    cells: tuple[str, ...]


class Layout(NamedTuple):
    separator: str
    lines_above: int
    header: tuple[str, ...]
    """Empty if there is none."""
    places: tuple[tuple[str, int], ...]
    """The columns to read, by name and number."""
    width: int

    @classmethod
    def under(cls, header: Row, places: Mapping[str, int]) -> Layout:
        return cls(header.separator, header.line, header.cells, tuple(places.items()), len(header.cells))


def opening_rows(path: Path) -> Iterator[Row]:
    """The first lines that hold anything, each split in every way that gives it several cells."""
    if head(path).startswith(b"PAR1"):
        yield Row(PARQUET, 0, parquet_titles(path))
        return
    for number, line in enumerate(islice(lines_of(path), MAX_TITLE_LINES), 1):
        for separator in _SEPARATORS:
            if 1 < len(cells := cells_of(line, separator)) <= MAX_COLUMNS and any(cells):
                is_marked = separator == " " and cells[0] in ("#", "%")  # as NumPy and MATLAB write a header
                yield Row(separator, number, cells[is_marked:])


def lines_of(path: Path) -> Iterator[str]:
    return chain.from_iterable(block.split("\n")[:-1] for block in whole_lines(path))


def cells_of(line: str, separator: str) -> tuple[str, ...]:
    with suppress(csv.Error):
        rows = csv.reader(
            [single_spaced(line) if separator == " " else line], delimiter=separator, skipinitialspace=True
        )
        return tuple(cell.strip() for cell in next(rows, ()))
    return ()


def single_spaced(text: str) -> str:
    text = re.sub(r"  +", " ", text.replace("\t", " "))
    return text.replace(" \n", "\n").replace("\n ", "\n").strip(" ")


def places_in(header: Row, names: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """The place of each column that the header has, under the first of its names, as `name_in` spells them."""
    titles = list(map(name_in, header.cells))
    found = {column: [name for name in own if name in titles] for column, own in names.items()}
    return {column: titles.index(own[0]) for column, own in found.items() if own}


def check_distinct(path: Path, layout: Layout) -> None:
    titles = list(map(name_in, layout.header))
    for column, place in layout.places:
        if titles.count(titles[place]) > 1:
            raise InputError(f"{path} has several columns for {column}. Keep one, or rename the others.")

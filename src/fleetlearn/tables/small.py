"""A table that is wanted whole, with a value in every cell: of roadside units, packet loss or a fleet."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.content import check_bytes
from fleetlearn.errors import InputError
from fleetlearn.tables.layout import Layout, check_distinct, opening_rows, places_in
from fleetlearn.tables.numbers import read_numbers
from fleetlearn.tables.table import open_table
from fleetlearn.tables.units import name_in, scale_of

MAX_BYTES = 10_000_000


class Column(NamedTuple):
    other_names: Sequence[str] = ()
    units: Mapping[str, float] | None = None
    """Those that a header may give in brackets, each with its worth in the column's own. Without, it is text."""
    is_small: bool = False
    """Whether no value can reach a thousand, so that a mark in one must be decimal."""


def read_table(path: Path, columns: Mapping[str, Column], *alternatives: Mapping[str, Column]) -> dict[str, Array]:
    """The `columns` of a table, or else the first of the `alternatives` that it has.

    The header is the first row that names them all, by any of their names, whatever its letter case or spacing.
    """
    check_bytes(path, MAX_BYTES)
    columns, layout = _layout(path, [columns, *alternatives])
    check_distinct(path, layout)
    with open_table([path], layout) as table:
        for name in columns:
            if (row := table.first(f"\"{name}\" = ''")) is not None:
                raise table.fault(row, f"{table.title(name)} is missing. Fill it in, or delete the row.")
        units = {name: own.units for name, own in columns.items() if own.units is not None}
        numbers = read_numbers(
            table,
            {name: scale_of(path, table.title(name), own) for name, own in units.items()},
            small=[name for name in units if columns[name].is_small],
            shares=[name for name in units if "%" in units[name]],
            gaps=False,
        )
        return {name: numbers[name] if name in units else np.array(table.values(f'"{name}"'), str) for name in columns}


def _layout(path: Path, choices: list[Mapping[str, Column]]) -> tuple[Mapping[str, Column], Layout]:
    missing: list[str] = []
    for row in opening_rows(path):
        for columns in choices:
            names = {name: list(map(name_in, (name, *own.other_names))) for name, own in columns.items()}
            places = places_in(row, names)
            if len(places) == len(columns):
                return columns, Layout.under(row, places)
            if places and (not missing or len(columns) - len(places) < len(missing)):
                missing = [name for name in columns if name not in places]
    if missing:
        raise InputError(f"{path} has no column for {' or '.join(missing)}. Add what is missing, under that name.")
    wanted = ", or ".join(f"{', '.join(first)} and {last}" for *first, last in choices)
    raise InputError(
        f"{path}: no row names the columns {wanted}. Save the table as UTF-8 CSV, with a header row that does."
    )

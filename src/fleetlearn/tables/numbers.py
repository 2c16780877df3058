"""A table's columns as numbers. DuckDB converts the plain cells, and `Numerals` rules on each other kind."""

from collections.abc import Collection, Mapping

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.tables.numerals import IN_DOUBT, Numerals
from fleetlearn.tables.table import Table

_MISSING = "('', 'nan', 'na', 'n/a', '#n/a', 'null', 'none', '-')"
_PLAIN, _POINT, _COMMA, _DOUBTFUL_POINT, _DOUBTFUL_COMMA, _ODD = range(6)


def is_missing(name: str) -> str:
    """SQL for whether a cell is empty, or says that it has no value."""
    return f'(strlen("{name}") < 5 AND lower("{name}") IN {_MISSING})'


def read_numbers(
    table: Table, scales: Mapping[str, float], small: Collection[str] = (), shares: Collection[str] = (), *, gaps: bool
) -> dict[str, Array]:
    """Each column times its scale.

    Values in the `small` ones are below a thousand, and cells in `shares` may end in %. With `gaps`, a cell that
    has no value is NaN.
    """
    kinds = {name: table.values(_kind(name, gaps)) for name in scales}
    cells = {name: _cells_to_judge(table, name, kinds[name]) for name in scales}
    numerals = Numerals(
        ((cell, name in small) for name in scales for _, cell, _ in cells[name]), table.layout.separator
    )
    columns = {}
    for name, scale in scales.items():
        values = table.values(f"coalesce({_plainly(name)}, 'nan'::DOUBLE)") * scale
        odd = {}
        for kind, cell, row in cells[name]:
            is_percent = name in shares and cell.endswith("%")
            try:
                number = numerals.read(cell.removesuffix("%" * is_percent))
            except ValueError as error:
                raise table.bad_cell(row, name, str(error)) from error
            if kind == _ODD:
                odd[cell] = number * (0.01 if is_percent else scale)
            elif kind >= _DOUBTFUL_POINT and abs(number) >= 1000:
                values[kinds[name] == kind] = np.round(values[kinds[name] == kind] / scale * 1000) * scale
        if odd:
            labels, codes = table.labels(f'"{name}"')
            rows = kinds[name] == _ODD
            values[rows] = np.array([odd.get(label, np.nan) for label in labels])[codes[rows]]
        columns[name] = values
    return columns


def _plainly(name: str) -> str:
    return f"""try_cast(replace("{name}", ',', '.') AS DOUBLE)"""


def _kind(name: str, gaps: bool) -> str:
    cell = f'"{name}"'
    return f"""(CASE
        WHEN NOT coalesce(isfinite({_plainly(name)}), false) THEN if({gaps} AND {is_missing(name)}, {_PLAIN}, {_ODD})
        WHEN ({cell} LIKE '%.___' OR {cell} LIKE '%,___') AND regexp_full_match({cell}, '{IN_DOUBT.pattern}')
            THEN if(contains({cell}, ','), {_DOUBTFUL_COMMA}, {_DOUBTFUL_POINT})
        WHEN contains({cell}, '.') THEN {_POINT} WHEN contains({cell}, ',') THEN {_COMMA} ELSE {_PLAIN} END)::TINYINT"""


def _cells_to_judge(table: Table, name: str, kinds: Array) -> list[tuple[int, str, int]]:
    """The kind, text and first row of each odd cell, and of one cell of each other kind that has a mark."""
    is_judged = kinds == _ODD
    for kind in range(_POINT, _ODD):
        is_judged[np.flatnonzero(kinds == kind)[:1]] = True
    table.database.register("judged", {"number": np.flatnonzero(is_judged)})
    found = table.database.sql(
        f"""SELECT "{name}", min(rowid) AS first FROM cells WHERE rowid IN (FROM judged) GROUP BY 1 ORDER BY first"""
    ).fetchall()
    table.database.unregister("judged")
    return [(kinds[row], cell, row) for cell, row in found]

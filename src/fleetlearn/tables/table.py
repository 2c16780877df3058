"""The chosen columns of files with one layout, held as text in DuckDB so that no cell passes through Python."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import duckdb
import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.content import unpack, whole_lines
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress, silent
from fleetlearn.tables.database import scratch
from fleetlearn.tables.layout import PARQUET, Layout, cells_of, lines_of, single_spaced

MAX_ROWS = 100_000_000
_SPARE_CELLS = 8
_TOTALS = r"(?i)(grand )?(totals?|sum|average|mean):?"


class Table:
    """The SQL table `cells` has a text column for each of the layout's names, and each row's `file` and `line`."""

    def __init__(self, database: duckdb.DuckDBPyConnection, files: Sequence[Path], layout: Layout) -> None:
        self.database, self.files, self.layout = database, files, layout
        self.places = dict(layout.places)

    def title(self, name: str) -> str:
        return self.layout.header[self.places[name]] if self.layout.header else name

    def values(self, expression: str) -> Array:
        """That of each row, in order. It must not be NULL."""
        return np.asarray(self.database.sql(f"SELECT {expression} AS v FROM cells").fetchnumpy()["v"])

    def labels(self, expression: str) -> tuple[list[str], Array]:
        """The distinct texts in order of appearance, and each row's place among them."""
        self.database.execute(
            f"DROP TYPE IF EXISTS label; CREATE TYPE label AS ENUM "
            f"(SELECT {expression} AS v FROM cells GROUP BY v ORDER BY min(rowid))"
        )
        ((labels,),) = self.database.sql("SELECT enum_range(NULL::label)").fetchall()
        return labels, self.values(f"enum_code(({expression})::label)::INTEGER")

    def first(self, condition: str, *values: object) -> int | None:
        """The number of the first row that meets it."""
        ((row,),) = self.database.execute(f"SELECT min(rowid) FROM cells WHERE {condition}", values).fetchall()
        return None if row is None else int(row)

    def fault(self, row: int, what: str) -> InputError:
        ((file, line),) = self.database.execute("SELECT file, line FROM cells WHERE rowid = ?", [row]).fetchall()
        path = self.files[file]
        if self.layout.separator == PARQUET:
            return InputError(f"{path}, row {line}: {what}")
        text = next(islice(lines_of(path), line - 1, None), "")
        cells = ", ".join(filter(None, cells_of(text, self.layout.separator)))
        return InputError(f"{path}, line {line}: in the row {quoted(cells)}, {what}")

    def bad_cell(self, row: int, name: str, what: str) -> InputError:
        ((cell,),) = self.database.execute(f'SELECT "{name}" FROM cells WHERE rowid = ?', [row]).fetchall()
        return self.fault(row, f"{quoted(self.title(name))[1:-1]} is {quoted(cell)}, {what}")


def quoted(text: str) -> str:
    """A user's text, short and unable to steer a terminal."""
    return f'"{repr(text[:160])[1:-1]}{"..." * (len(text) > 160)}"'


@contextmanager
def open_table(files: Sequence[Path], layout: Layout, progress: Progress = silent) -> Iterator[Table]:
    """Blank rows, comments, repeated headers and a last row of totals are left out."""
    with scratch(files[0] if len(files) == 1 else files[0].parent) as (database, folder):
        table = Table(database, files, layout)
        if layout.separator == PARQUET:
            _load_parquet(table, folder / "table.parquet")
        else:
            _load_text(table, folder / "table.csv", progress)
        if table.first("true") is None:
            raise InputError(f"{files[0]} has no rows under its header.")
        yield table


def _check_count(path: Path, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path} brings the table to more than {MAX_ROWS:,} rows. Give a part of it.")


def _load_parquet(table: Table, copy: Path) -> None:
    cells = ", ".join(f"coalesce(trim(#{place + 1}::VARCHAR), '') AS \"{name}\"" for name, place in table.layout.places)
    rows = 0
    for number, path in enumerate(table.files):
        source = str(unpack(path, copy.with_stem(str(number))))
        rows += table.database.execute("SELECT count(*) FROM read_parquet(?)", [source]).fetchall()[0][0]
        _check_count(path, rows)
        table.database.execute(
            f"{'INSERT INTO cells' if number else 'CREATE TABLE cells AS'} "
            f"SELECT {number} AS file, row_number() OVER () AS line, {cells} FROM read_parquet(?)",
            [source],
        )


def _load_text(table: Table, copy: Path, progress: Progress) -> None:
    layout = table.layout
    starts = _join(table.files, layout, copy, progress)
    cells = [f"c{place}" for place in range(layout.width + _SPARE_CELLS)]
    width = max((place + 1 for place, title in enumerate(layout.header) if title), default=layout.width)
    is_crowded = f"ltrim(concat({', '.join(cells[width:])})) <> ''"
    # Where the last column is not needed, a cell too many may have pushed only an empty one off the end.
    if layout.separator == "," and width - 1 not in table.places.values():
        is_crowded += f" OR c{layout.width} IS NOT NULL"
    titles = {place: layout.header[place] for place in table.places.values() if layout.header}
    is_header = " AND ".join(f"{_trimmed(place)} = $title{place}" for place in titles) or "false"
    chosen = ", ".join(f'{_trimmed(place)} AS "{name}"' for name, place in layout.places)
    table.database.execute(
        f"""CREATE TABLE cells AS
        SELECT file, (line - ($starts::BIGINT[])[file + 1])::INTEGER + {layout.lines_above} AS line, {chosen},
            contains(whole, chr(10)) AS is_open, {is_crowded} AS is_crowded, regexp_full_match(c0, $totals) AS is_total
        FROM (
            SELECT row_number() OVER () AS line, concat({", ".join(cells)}) AS whole, *
            FROM read_csv($path, delim = $separator, columns = $columns, quote = '"', escape = '"', header = false,
                nullstr = $nothing, auto_detect = false, null_padding = true, strict_mode = false, parallel = false))
        WHERE ltrim(whole) <> '' AND NOT (c0 = '#' OR starts_with(c0, '# ')) AND NOT ({is_header})""",
        {
            "path": str(copy),
            "separator": layout.separator,
            "columns": {"file": "INTEGER"} | dict.fromkeys(cells, "VARCHAR"),
            "nothing": "\uffff",  # no cell but the padding is to be null
            "starts": starts,
            "totals": _TOTALS,
            **{f"title{place}": title for place, title in titles.items()},
        },
    )
    copy.unlink()
    if table.first("is_total") is not None:
        table.database.execute(
            """CREATE OR REPLACE TABLE cells AS FROM cells
            WHERE NOT is_total OR rowid NOT IN (SELECT max(rowid) FROM cells GROUP BY file) ORDER BY rowid"""
        )
    if (row := table.first("is_open")) is not None:
        raise table.fault(row, "a cell runs over several lines. Close its quote, or put it on one line.")
    if (row := table.first("is_crowded")) is not None:
        raise table.fault(
            row,
            f"there are more cells than the {'header' if layout.header else 'first row'} has. "
            "Is a decimal comma unquoted?",
        )


def _trimmed(place: int) -> str:
    """Trimming is slow, and seldom needed."""
    return f"if(starts_with(c{place}, ' ') OR ends_with(c{place}, ' '), trim(c{place}), coalesce(c{place}, ''))"


def _join(files: Sequence[Path], layout: Layout, copy: Path, progress: Progress) -> list[int]:
    """Write all rows as one plain file, each led by its file's number. Give the count of lines before each file."""
    starts, lines = [], 0
    with copy.open("w", encoding="utf-8", newline="") as joined:
        for number, path in enumerate(files):
            starts.append(lines)
            lead, to_skip = f"{number}{layout.separator}", layout.lines_above
            for block in whole_lines(path, progress if len(files) == 1 else silent):
                *skipped, block = block.split("\n", to_skip)
                to_skip -= len(skipped)
                block = block.replace("\xa0", " ").replace("\t", "\t" if layout.separator == "\t" else " ")
                if layout.separator == " ":
                    block = single_spaced(block)
                elif '"' in block:
                    block = block.replace(f'{layout.separator} "', f'{layout.separator}"')
                lines += block.count("\n")
                _check_count(path, lines)
                if block:
                    joined.write(lead + block[:-1].replace("\n", f"\n{lead}") + "\n")
    return starts

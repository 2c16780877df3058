"""Reading a data set from a CSV or Parquet table, with one row for each sample."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress
from fleetlearn.tables.layout import Layout, Row, check_distinct, places_in
from fleetlearn.tables.numbers import is_missing, read_numbers
from fleetlearn.tables.table import Table, open_table, quoted
from fleetlearn.tables.units import name_in
from fleetlearn.tasks.classify.dataset import Dataset
from fleetlearn.tasks.classify.npz import create_dataset
from fleetlearn.tasks.classify.table_header import find_header, find_label_columns
from fleetlearn.tasks.task import MAX_DATA_BYTES

MAX_CATEGORIES = 100
_OPTIONAL_COLUMNS = {name: [name] for name in ("split", "node", "track")}
_SPLITS = {"0": 0, "false": 0, "train": 0, "training": 0} | dict.fromkeys(
    ("1", "true", "test", "testing", "val", "valid", "validation"), 1
)
_DATA_FRAME_INDEX = re.compile(r"(unnamed:? ?\d+|__index_level_\d+__)?", re.IGNORECASE)
_ROW_ID_NAMES = ("id", "index", "idx", "row", "rowid", "sample", "sampleid")
_NUMBER = "[-+\u2212]?[.,]?[0-9][0-9.,'' \u2019\u202f]*([eE][-+]?[0-9]+)?"


def read_labelled_table(path: Path, progress: Progress) -> Dataset:
    layout = _find_layout(path)
    with open_table([path], layout, progress) as table:
        row_count = len(table.values("file"))
        names = [name for name in table.places if not _is_row_id(table, name)]
        if not (feature_names := [name for name in names if name.startswith("feature")]):
            raise InputError(f"{path} has no column of features beside {table.title('y')}. Add one.")
        _check_size(path, row_count * len(feature_names))
        for name in names:
            if name not in ("node", "track") and (row := table.first(f"\"{name}\" = ''")) is not None:
                raise table.fault(row, f"{table.title(name)} is missing. Fill it in, or delete the row.")
        numeric = [name for name in names if _is_numeric(table, name)]
        optional = [name for name in numeric if name in ("node", "track")]
        columns = read_numbers(table, {name: 1 for name in numeric if name not in optional}, gaps=False)
        for name, values in read_numbers(table, dict.fromkeys(optional, 1), gaps=True).items():
            columns[name] = np.nan_to_num(values, nan=-1)
        features: list[tuple[str, Array]] = []
        for name in feature_names:
            features += [(table.title(name), columns.pop(name))] if name in columns else _encode_text(table, name)
            _check_size(path, row_count * len(features))
        columns |= {name: _read_text(table, name) for name in names if name not in (*feature_names, *numeric)}
    titles, values_by_feature = zip(*features, strict=True)
    data = create_dataset(path, np.column_stack(values_by_feature).astype(np.float64, copy=False), columns)
    return replace(data, feature_names=titles)


def _find_layout(path: Path) -> Layout:
    if (header := find_header(path)) is None:
        raise InputError(
            f"{path}: no header row names a column label, class, target or y. Give a CSV or Parquet table with the "
            "classes under one of these names, a .npz file or a directory of class directories."
        )
    label_index, *others = find_label_columns(header)
    if others:
        titles = " and ".join(header.cells[index] for index in (label_index, *others))
        raise InputError(f"{path}: {titles} could each hold the classes. Keep one, and remove or rename the others.")
    indices = places_in(header, _OPTIONAL_COLUMNS)
    check_distinct(path, Layout.under(header, indices))
    indices["y"] = label_index
    return Layout.under(header, indices | _list_features(header, set(indices.values())))


def _list_features(header: Row, excluded: set[int]) -> dict[str, int]:
    return {
        f"feature{index}": index
        for index, title in enumerate(header.cells)
        if index not in excluded and not _DATA_FRAME_INDEX.fullmatch(title)
    }


def _check_size(path: Path, value_count: int) -> None:
    if 8 * value_count > MAX_DATA_BYTES:
        raise InputError(f"{path} would take more than {MAX_DATA_BYTES // 10**9} GB. Use fewer rows or columns.")


def _is_row_id(table: Table, name: str) -> bool:
    """As a feature, a row's id would reveal the class in a table that is sorted by class."""
    query = f'SELECT count(DISTINCT "{name}") = count(*) FROM cells'
    return name_in(table.title(name)) in _ROW_ID_NAMES and bool(table.database.sql(query).fetchall()[0][0])


def _is_numeric(table: Table, name: str) -> bool:
    """A feature counts if most of its cells are numbers, so that a mistyped one is reported. Other columns need all."""
    unit = "( [^ ]+|%)?" if name.startswith("feature") else ""
    is_number = f"""regexp_full_match("{name}", '{_NUMBER}{unit}')"""
    query = f"SELECT avg(({is_number})::INTEGER) FROM cells WHERE NOT {is_missing(name)}"
    ((fraction,),) = table.database.sql(query).fetchall()
    return fraction is None or bool(fraction > 0.5 if name.startswith("feature") else fraction == 1)


def _read_categories(table: Table, name: str) -> tuple[list[str], Array]:
    """Return the distinct texts and each row's index among them. Words that differ only in case are ambiguous."""
    labels, codes = table.labels(f'"{name}"')
    spellings: dict[str, str] = {}
    for index, label in enumerate(labels):
        if (first := spellings.setdefault(label.casefold().rstrip("."), label)) != label and len(label) > 2:
            hint = "Spell both alike, or give them distinct names."
            raise table.bad_cell(
                int((codes == index).argmax()), name, f"but an earlier row has {quoted(first)}. {hint}"
            )
    return labels, codes


def _encode_text(table: Table, name: str) -> list[tuple[str, Array]]:
    """Return ISO 8601 times as seconds since 1970, and other text as a column of 0 and 1 for each value."""
    title, seconds = table.title(name), f'epoch(try_cast("{name}" AS TIMESTAMPTZ))'
    table.database.execute("SET TimeZone = 'UTC'")
    if (row := table.first(f"NOT coalesce(isfinite({seconds}), false)")) is None:
        return [(title, table.values(seconds))]
    labels, codes = _read_categories(table, name)
    if len(labels) > MAX_CATEGORIES or 1 < len(labels) == len(codes):
        raise table.bad_cell(
            row,
            name,
            f"one of {len(labels):,} different texts in that column, which are too many for categories. "
            "Write them as numbers or as ISO 8601 times, or remove the column.",
        )
    return [(f"{title}={label}", codes == labels.index(label)) for label in sorted(labels)]


def _read_text(table: Table, name: str) -> Array:
    """Return the labels as text, `split` as 0 or 1, and `node` or `track` in sorted order, with -1 for no value."""
    labels, codes = _read_categories(table, name) if name == "y" else table.labels(f'"{name}"')
    if name == "y":
        return np.asarray(np.array(labels)[codes])
    if name != "split":
        indices = {label: index for index, label in enumerate(sorted(set(labels) - {"", "-1"}))}
        return np.asarray(np.array([indices.get(label, -1) for label in labels])[codes])
    values = np.array([_SPLITS.get(label.lower(), -1) for label in labels])[codes]
    if values.min() < 0:
        raise table.bad_cell(int(values.argmin()), name, "which is not a split. Write train or test.")
    return np.asarray(values)

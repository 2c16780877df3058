"""A scratch DuckDB that keeps within bounded memory, and writes only in its own folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from fleetlearn.content import unpack
from fleetlearn.errors import InputError


@contextmanager
def scratch(path: Path) -> Iterator[tuple[duckdb.DuckDBPyConnection, Path]]:
    """A database and a folder in which to read `path`."""
    with tempfile.TemporaryDirectory(prefix="fleetlearn-") as folder:
        config: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "memory_limit": "256MB",
            "threads": 2,
            "temp_directory": folder,
        }
        try:
            with duckdb.connect(config=config) as database:
                database.execute("SET enable_progress_bar = false")
                yield database, Path(folder)
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(folder, "")
            raise InputError(f"{path} is not an intact table ({cause!r:.200}). Write it again.") from error


def parquet_titles(path: Path) -> tuple[str, ...]:
    with scratch(path) as (database, folder):
        return tuple(database.read_parquet(str(unpack(path, folder / "table.parquet"))).columns)

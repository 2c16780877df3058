"""The one reader of users' tables."""

from fleetlearn.tables.small import Column, read_table
from fleetlearn.tables.units import METRES, SHARES

__all__ = ["METRES", "SHARES", "Column", "read_table"]

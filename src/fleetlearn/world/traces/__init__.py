"""Recorded movement: a reader for each format, and the cleaning that all share."""

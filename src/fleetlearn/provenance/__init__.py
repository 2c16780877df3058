"""Tracking the files and modules that the user's code reads."""

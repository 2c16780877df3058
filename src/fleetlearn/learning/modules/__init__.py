"""Copying a user's module for each node, and finding out what state it keeps."""

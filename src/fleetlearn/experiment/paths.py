"""The scenario keys that can name files or code."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fleetlearn import plugins
from fleetlearn.errors import InputError, suggestion
from fleetlearn.radio import backhaul, loss
from fleetlearn.settings import Settings
from fleetlearn.tasks.settings import BUILT_IN_TASKS, DRAWN_SIGNS, FULL_SIZE_MODEL

CODE_KEYS = {"task.name": BUILT_IN_TASKS, "task.model": ("mlp", "cnn", FULL_SIZE_MODEL), "radio.link_model": ()}
_WORDS: dict[str, tuple[str, ...]] = {
    "world.map": ("town",),
    "world.trace": (),
    "world.rsus": (),
    "radio.loss": tuple(loss.BUILT_IN),
    "radio.backhaul": backhaul.LAYOUTS,
    "task.data": (DRAWN_SIGNS,),
    "task.weights": (),
    **CODE_KEYS,
}
"""For each such key, the values that are built in."""
_METHOD_KEY = re.compile(r"(groups\.[^.]+\.)?method")


def anchored(key: str, value: Any, folder: Path) -> Any:
    """The value, made absolute if it is a path relative to `folder`. An object becomes a reference to it."""
    is_code = key in CODE_KEYS or _METHOD_KEY.fullmatch(key)
    if not isinstance(value, str | os.PathLike):
        is_plain = value is None or isinstance(value, int | float | list | dict)
        return plugins.hold(value) if is_code and not is_plain else value
    text = os.fspath(value)
    if key not in _WORDS and not is_code:
        return text
    if key in ("world.trace", "task.weights", "radio.link_model") and text.lower() == "none":
        return None
    if text.lower() in _WORDS.get(key, ()):
        return text.lower()
    if not text.strip():
        raise InputError(f"{key} is empty. Give it a value, or leave it out.")
    return text if is_code and ".py" not in text else str((folder / Path(text).expanduser()).resolve())


def references(settings: Settings, only: Iterable[str] = _WORDS) -> Iterator[tuple[str, str]]:
    """The keys whose values are the user's own, with those values."""
    for key in only:
        table, name = key.split(".")
        value = getattr(getattr(settings, table), name)
        if isinstance(value, str) and value not in _WORDS[key]:
            yield key, value


def input_files(settings: Settings, only: Iterable[str] = _WORDS) -> dict[str, Path]:
    """The files and folders that a scenario or a node's config names, by key, once each is seen to exist."""
    files = {}
    for key, value in references(settings, only):
        words, path = _WORDS[key], plugins.source_file(value) if key in CODE_KEYS else Path(value)
        if key in CODE_KEYS:
            plugins.check(value, key, words)
        if path is None:
            continue
        if not path.exists():
            remedy = suggestion(path.name, [*words, "a file"]) if words and not path.suffix else "Check the path."
            raise InputError(f"{key}: {path} does not exist. {remedy}")
        if not (path.is_file() or (key in ("task.data", "world.trace") and path.is_dir())):
            raise InputError(f"{key}: {path} is not a file. Give the path of one.")
        if not os.access(path, os.R_OK):
            raise InputError(f"{key}: {path} cannot be read. Check its permissions.")
        files[key] = path
    return files

"""The option that all commands take, and how the values of others are read."""

import re
import tomllib
from typing import Annotated, Any

import typer

from fleetlearn.errors import InputError

LOCAL_CLUSTER = "local"

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]


def overrides(assignments: list[str] | None) -> dict[str, Any]:
    return {key: _value(text) for key, text in (_parts("--set", "KEY=VALUE", each) for each in assignments or ())}


def sweeps(assignments: list[str] | None) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for key, text in (_parts("--sweep", "KEY=V1,V2", each) for each in assignments or ()):
        values = _value(f"[{text}]")
        if not (isinstance(values, list) and all(map(_is_plain, values))):
            values = [_value(part.strip()) for part in text.split(",") if part.strip()]
        elif len(values) == 1 and isinstance(values[0], list):  # the values were written as one list
            values = values[0]
        found.setdefault(key, []).extend(values)
    return found


def with_ray_address(arguments: list[str]) -> list[str]:
    """`--ray` may stand alone, which Typer has no way to say."""
    return [
        f"--ray={LOCAL_CLUSTER}" if word == "--ray" and not re.fullmatch(r"auto|local|[^-].*:\d+", after) else word
        for word, after in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def _parts(option: str, form: str, text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise InputError(f"{option} {text}: write {form}, with a key such as world.vehicles.")
    return key, value


def _value(text: str) -> Any:
    """TOML, or else a bare string."""
    try:
        (parsed,) = tomllib.loads(f"v = {text.lower() if text.lower() in ('true', 'false') else text}").values()
    except ValueError, RecursionError:
        return float(text) if re.fullmatch(r"-?(\.\d+|\d+\.)", text) else text
    return parsed if _is_plain(parsed) else text


def _is_plain(value: object) -> bool:
    return isinstance(value, bool | int | float | str | list | dict)

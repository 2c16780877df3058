"""Settings checked against their fields, with errors in the user's terms."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError

from fleetlearn.errors import InputError, suggestion


def validated[Table: BaseModel](
    kind: type[Table], values: dict[str, Any], origin: Callable[[str], str], prefix: str = ""
) -> Table:
    """`origin` says where a dotted key was written, as the start of a message."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        faults = error.errors()
    fault = faults[0]
    owner: type[BaseModel] = kind
    parts: list[str] = []
    within = None
    for part in map(str, fault["loc"]):
        if within:  # a place in a list of tables, or a table's name
            parts += [part] * (within is dict)
            within = None
            continue
        parts.append(part)
        inner = owner.model_fields[part].annotation if part in owner.model_fields else None
        if get_origin(inner) in (list, dict):
            within, inner = get_origin(inner), get_args(inner)[-1]
        if not (isinstance(inner, type) and issubclass(inner, BaseModel)):
            break
        owner = inner
    key = prefix + ".".join(parts)
    field = owner.model_fields.get(parts[-1]) if parts else None
    if fault["type"] == "extra_forbidden":
        problem = f"is not a setting. {_nearest_key(kind, owner, parts, prefix)}"
    elif fault["type"] == "model_type":
        problem = f"is a table. Set its keys, such as {key}.{next(iter(owner.model_fields))}."
    elif field and get_origin(field.annotation) is Literal:
        problem = f"cannot be {fault['input']!r}. {suggestion(str(fault['input']), get_args(field.annotation))}"
    elif isinstance(fault["input"], str) and fault["type"] in ("int_type", "float_type"):
        problem = f"cannot be {fault['input']!r}. Write a plain number, such as 20 or 0.5, without quotes or a unit."
    elif fault["type"] == "value_error":
        problem = f"cannot be {fault['input']!r}. {fault['ctx']['error']}."
    else:
        hint = f" ({field.description})" if field and field.description else ""
        problem = f"cannot be {fault['input']!r}{hint}. {fault['msg'].replace('Input', 'It', 1)}."
    raise InputError(f"{origin(key)}{key} {problem}")


def _nearest_key(kind: type[BaseModel], owner: type[BaseModel], parts: list[str], prefix: str) -> str:
    elsewhere = [key for key in _keys(kind) if parts[0] != "groups" and key.rpartition(".")[2] == parts[-1].lower()]
    if elsewhere:
        return f"Did you mean {prefix}{elsewhere[0]}?"
    return suggestion(parts[-1], owner.model_fields) if owner.model_fields else "This method has none."


def _keys(kind: type[BaseModel]) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{key}" for key in _keys(field.annotation))

"""The methods that a user asks for, with their settings."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fleetlearn import plugins
from fleetlearn.errors import InputError, suggestion
from fleetlearn.experiment.paths import anchored
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.experiment.validation import validated
from fleetlearn.files import fingerprint
from fleetlearn.methods import BUILT_IN
from fleetlearn.node import Method

_NAMES = {kind: name for name, kind in BUILT_IN.items()}


@dataclass(frozen=True)
class Entry:
    """A method as it enters a comparison. Its name is also that of its table of settings."""

    name: str
    method: Method
    given: Any = None
    """What gives it again on another machine: a name, a whole path to a class, or the user's object."""
    of_groups: Mapping[str, Entry] = field(default_factory=dict)
    """For the groups that run another."""

    def settings(self) -> dict[str, Any]:
        """The scenario's tables for it and for its groups' methods."""
        return {
            each.name: each.method.model_dump(mode="json", exclude_none=True)
            for each in (*self.of_groups.values(), self)
        }

    def identity(self, digests: Mapping[type, str], swept: Collection[str] = ()) -> str:
        """Changes with the methods' code and settings, apart from those that are swept."""
        parts = {group: each for group, each in self.of_groups.items() if f"groups.{group}.method" not in swept}
        values = {
            group: [
                each.name,
                digests[type(each.method)],
                {
                    key: value
                    for key, value in each.settings()[each.name].items()
                    if f"methods.{each.name}.{key}" not in swept
                },
            ]
            for group, each in (parts | {"": self}).items()
        }
        return fingerprint(values)


def entries(
    wanted: Sequence[str | Method | type[Method]], scenario: Scenario, origin: Callable[[str], str]
) -> list[Entry]:
    """An instance keeps its own settings; a name or a class takes them from the scenario. Every table is checked."""
    of_groups = {name: group.method for name, group in scenario.groups.items() if group.method}
    found = [_named(method) for method in (*wanted, *of_groups.values())]
    names = [name for name, _ in found[: len(wanted)]]
    if not names or len({name.lower() for name in names}) < len(names):
        raise InputError(f"Name each method once, not: {', '.join(names) or 'none'}.")
    known = BUILT_IN | {name: type(method) if isinstance(method, Method) else method for name, method in found}
    for name in scenario.methods.keys() - known.keys() - set(plugins.installed("method") if scenario.methods else ()):
        raise InputError(
            f"{origin(f'methods.{name}')}methods.{name} is not a method of this run. {suggestion(name, known)} "
            "If it is your own, run it too or remove its table."
        )

    def configured(name: str) -> Method:
        return validated(known[name], scenario.methods.get(name, {}), origin, f"methods.{name}.")

    for name in scenario.methods.keys() & known.keys():
        configured(name)
    made = [
        Entry(name, method if isinstance(method, Method) else configured(name), _whole(given))
        for (name, method), given in zip(found, (*wanted, *of_groups.values()), strict=True)
    ]
    groups = dict(zip(of_groups, made[len(wanted) :], strict=True))
    return [replace(entry, of_groups=groups) for entry in made[: len(wanted)]]


def _whole(given: Any) -> Any:
    return anchored("method", given.strip(), Path.cwd()) if isinstance(given, str) else given


def _named(method: Any) -> tuple[str, Method | type[Method]]:
    name = None
    if isinstance(method, str):
        text = method.strip()
        if text.lower() in BUILT_IN:
            return text.lower(), BUILT_IN[text.lower()]
        if len(words := text.replace(",", " ").split()) > 1 and ".py" not in text:
            raise InputError(f"To run several methods, use: compare --methods {','.join(words)}")
        reference = _whole(text)
        plugins.check(reference, "method", tuple(BUILT_IN))
        method, name = plugins.load(reference, "method"), None if ":" in reference else reference
    kind = type(method) if isinstance(method, Method) else method
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise InputError(f"{getattr(kind, '__name__', kind)} is not a method. Derive it from fleetlearn.Method.")
    if kind.__init__ is not Method.__init__:
        raise InputError(
            f"{kind.__name__} defines __init__. Declare its settings as fields instead: `share: float = 0.5`."
        )
    for member in ("run", "serve", "cloud", "chat"):
        if not inspect.iscoroutinefunction(getattr(kind, member)):
            raise InputError(f"{kind.__name__}.{member} is not a coroutine. Define it with `async def`.")
    return name or _NAMES.get(kind, kind.__name__), method

"""Reading a scenario from a file or a built-in name, with overrides."""

import copy
import re
import tomllib
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fleetlearn import plugins
from fleetlearn.errors import InputError, suggestion
from fleetlearn.experiment.paths import anchored, input_files
from fleetlearn.experiment.scenario import BUILT_IN, Scenario
from fleetlearn.experiment.validation import validated
from fleetlearn.files import PathLike

MAX_BYTES = 1_000_000
_MAX_KEY_PARTS = 8


class Source:
    """A scenario as the user wrote it."""

    def __init__(self, scenario: PathLike, overrides: Mapping[str, Any], held: dict[int, str] | None = None) -> None:
        """Sources that share `held` give one object one name."""
        self._held = {} if held is None else held
        self._path, self._text = Path(scenario).expanduser(), ""
        self.values: dict[str, Any] = {}
        if isinstance(scenario, str) and scenario.lower() in BUILT_IN:
            self._put("", copy.deepcopy(BUILT_IN[scenario.lower()]), Path.cwd())
        else:
            self._put("", self._read(), self._path.parent)
        for key, value in overrides.items():
            self._put(key, value, Path.cwd())
        self._overridden = list(overrides)

    def scenario(self) -> Scenario:
        scenario = self.as_written()
        scenario.check()
        input_files(scenario)
        return scenario.resolved()

    def as_written(self) -> Scenario:
        return validated(Scenario, self.values, self.origin)

    def origin(self, key: str) -> str:
        """The file and line of a dotted key, as the start of a message; nothing for an override."""
        if not self._text or any(f"{other}.".startswith(f"{key}.") for other in self._overridden):
            return ""
        table = ""
        for number, line in enumerate(self._text.splitlines(), 1):
            if header := re.match(r"\s*\[([^\[\]]+)\]", line):
                table = f"{header[1].strip()}."
            if (table if header else f"{table}{line.partition('=')[0].strip()}.").startswith(f"{key}."):
                return f"{self._path}, line {number}: "
        return f"{self._path}: "

    def _read(self) -> dict[str, Any]:
        path = self._path
        if not path.is_file():
            remedy = "Check the path." if path.suffix else suggestion(path.name, [*BUILT_IN, "a .toml file"])
            raise InputError(f"{path} is neither a scenario file nor a built-in scenario. {remedy}")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is too large to be a scenario. Write one with `fleetlearn init`.")
        try:
            self._text = path.read_text(encoding="utf-8-sig")
            return tomllib.loads(self._text)
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(
                f"{path} is not valid TOML: {error}. Put text in quotes, paths with backslashes in single quotes, "
                "and write decimals with a point."
            ) from error

    def _put(self, key: str, value: Any, folder: Path) -> None:
        *tables, name = key.split(".")
        if len(tables) > _MAX_KEY_PARTS:
            raise InputError(f"{key} is nested deeper than any setting. See `fleetlearn init` for the keys.")
        if isinstance(value, Mapping) and value:
            for inner, item in value.items():
                self._put(f"{key}.{inner}" if key else inner, item, folder)
        elif key:
            table = self.values
            for part in tables:
                table = table.setdefault(part, {})
                if not isinstance(table, dict):
                    raise InputError(f"{key} is not a setting: {part} holds a value, not a table of keys.")
            if isinstance(value, np.generic | np.ndarray):
                value = value.tolist()
            if not (isinstance(value, Mapping) and name in table):
                table[name] = self._held.get(id(value)) or anchored(key, value, folder)
                if isinstance(table[name], str) and table[name] in plugins.held:
                    self._held[id(value)] = table[name]
                    weakref.finalize(self, plugins.held.pop, table[name], None)

"""The modules beside a user's file, which it may import as it would if it were run as a script."""

import importlib
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from fleetlearn.files import digest

_IMPORT = re.compile(r"^[ \t]*(from[ \t]+\w+(?=[\w.]*[ \t]+import)|import[ \t].*)", re.MULTILINE)


def code_files(path: Path) -> list[Path]:
    """The file, and the neighbours that it imports, directly or through each other."""
    files = [path]
    for file in files:
        text = file.read_bytes().decode(errors="replace")
        for name in sorted({word for line in _IMPORT.findall(text) for word in re.findall(r"\w+", line)}):
            package = path.parent / name
            found = sorted(package.rglob("*.py")) if package.is_dir() else [package.with_suffix(".py")]
            files += [other for other in found if other.is_file() and other not in files]
    return files


class Loader(SourceFileLoader):
    def set_data(self, *_arguments: Any, **_options: Any) -> None:
        """No bytecode is left among the user's files."""


class _Finder:
    """Each neighbour's name stands for the one beside the file that was last loaded."""

    def __init__(self) -> None:
        self._homes: dict[str, Path] = {}
        self._contents: dict[Path, str] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        if (home := self._homes.get(name.partition(".")[0])) is None:
            return None
        spec = PathFinder.find_spec(name, path or [str(home), *sys.path])
        if spec and isinstance(spec.loader, SourceFileLoader) and Path(spec.loader.path).is_relative_to(home):
            spec.loader = Loader(name, spec.loader.path)
        return spec

    def offer(self, path: Path) -> None:
        contents = {file: digest(file) for file in code_files(path)[1:]}
        is_edited = any(self._contents.get(file, now) != now for file, now in contents.items())
        names = {file.relative_to(path.parent).parts[0].removesuffix(".py") for file in contents} - {"fleetlearn"}
        for name in [name for name in sys.modules if name.partition(".")[0] in names]:
            file = Path(getattr(sys.modules[name], "__file__", None) or sys.prefix)
            is_installed = file.is_relative_to(sys.prefix) or file.is_relative_to(sys.base_prefix)
            if not is_installed and (is_edited or file not in contents):  # or it is another folder's, of that name
                del sys.modules[name]
        self._contents |= contents
        self._homes |= dict.fromkeys(names, path.parent)
        if names and self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        importlib.invalidate_caches()


offer = _Finder().offer

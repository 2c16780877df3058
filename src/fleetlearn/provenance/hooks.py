"""The interpreter hooks that observe file accesses: an audit hook, and call events in the user's code."""

import builtins
import glob
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

from fleetlearn.provenance.locations import classify_path, get_signature
from fleetlearn.provenance.recording import (
    Access,
    AccessType,
    CallSite,
    Recording,
    activate_recording,
    active_recordings,
    module_signatures,
    report_access,
)

_WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_EXISTENCE_CHECKS = (os.path.exists, os.path.isfile, Path.exists, Path.is_file)
# These modules read tracebacks, bytecode and compiler caches, which are not inputs.
_IGNORED_READERS = (
    *("linecache", "importlib._bootstrap", "importlib.metadata", "_frozen_importlib", "zipimport"),
    *("numba.", "triton.", "torch._dynamo.", "torch._inductor.", "matplotlib.font_manager"),
)
_UNRESERVED_TOOL_IDS = (4, 3)


def record_accesses() -> AbstractContextManager[Recording]:
    """Record which files are accessed in the block, by any thread or forked descendant."""
    _install_hooks()
    return activate_recording()


@cache
def _install_hooks() -> int | None:
    """Return the `sys.monitoring` tool id, or None if other tools use all of them."""
    sys.addaudithook(_handle_audit_event)
    tool_id = next((tool_id for tool_id in _UNRESERVED_TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), None)
    if tool_id is not None:
        sys.monitoring.use_tool_id(tool_id, "fleetlearn")
        sys.monitoring.register_callback(tool_id, sys.monitoring.events.CALL, _handle_call)
    return tool_id


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _AUDIT_HANDLERS and active_recordings:
        with suppress(TypeError, ValueError, FileNotFoundError):  # the audited call reports its own invalid arguments
            _AUDIT_HANDLERS[event](*arguments)


def _handle_exec(code: object) -> None:
    if isinstance(code, CodeType) and classify_path(path := code.co_filename) == "user" and os.path.isfile(path):
        module_signatures[path] = get_signature(path)
        _report_path("read", path, is_import=True)
        if (tool_id := _install_hooks()) is not None:
            for nested_code in _walk_code(code):
                sys.monitoring.set_local_events(tool_id, nested_code, sys.monitoring.events.CALL)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _handle_listing(directory: Any) -> None:
    # A scan by the glob module has been reported as its pattern, which unrelated files do not match.
    if not isinstance(directory, int) and sys._getframe(2).f_globals.get("__name__") != "glob":
        _report_pattern(directory, "*")


def _handle_subprocess(_executable: Any, arguments: Any, directory: Any, _environment: Any) -> None:
    for argument in arguments if isinstance(arguments, list | tuple) else ():
        if os.path.isfile(path := os.path.join(os.fsdecode(directory or ""), os.fsdecode(argument))):
            _report_path("probe", path)


def _handle_call(_code: CodeType, _offset: int, function: Any, argument: object) -> object:
    """Report a path that the user's code passes as a first argument. Other call instructions are not reported again."""
    if not issubclass(type(argument), str | PurePath):
        return sys.monitoring.DISABLE
    if function is importlib.import_module:
        if file := getattr(sys.modules.get(str(argument)), "__file__", None):
            _report_path("read", file)
    elif any(function is check for check in _EXISTENCE_CHECKS):
        _report_path("probe", argument)
    elif not _can_open_natively(function):
        return sys.monitoring.DISABLE
    elif os.path.isfile(str(argument)):
        _report_path("probe", argument)
    return None


def _can_open_natively(function: object) -> bool:
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    if package == "builtins":  # also the default of Rust extension types, such as safetensors.safe_open
        return not hasattr(builtins, getattr(function, "__name__", ""))
    return package not in sys.stdlib_module_names and package != "fleetlearn" and not hasattr(function, "__objclass__")


def _report_pattern(directory: Any, pattern: Any) -> None:
    _report_path(
        "glob", os.path.join(glob.escape(os.path.abspath(os.fsdecode(directory or "."))), os.fsdecode(pattern))
    )


def _report_path(access_type: AccessType, path: Any, is_import: bool = False) -> None:
    if not active_recordings or path is None or isinstance(path, int):
        return
    if classify_path(path := os.path.abspath(os.fsdecode(path))) != "user":
        return
    if (call_site := _find_call_site(is_import or access_type == "write")) is not None:
        report_access(Access(access_type, path, call_site), get_signature(path))


def _find_call_site(accepts_any_caller: bool) -> CallSite | None:
    """Return the user's frames that fleetlearn has called, or None if the access is not on behalf of the user's code.

    The result is empty if fleetlearn has called a library directly, such as a torchvision data set.
    """
    user_frames: list[FrameType] = []
    called_count, has_library_frame, has_fleetlearn_frame = 0, False, False
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is globals():
            continue
        owner, module_name = classify_path(frame.f_code.co_filename), str(frame.f_globals.get("__name__"))
        if owner == "user":
            user_frames.append(frame)
        elif owner == "fleetlearn":
            called_count, has_fleetlearn_frame = len(user_frames), True
        elif not user_frames and not has_fleetlearn_frame:
            if module_name.startswith(_IGNORED_READERS) and not accepts_any_caller:
                return None
            has_library_frame |= owner == "library"
    call_site = []
    for user_frame in user_frames[:called_count] if has_fleetlearn_frame else user_frames:
        call_site.append((user_frame.f_code.co_filename, user_frame.f_lineno))
        if user_frame.f_code.co_name == "<module>":  # outer frames only imported this module
            break
    is_internal = has_fleetlearn_frame and not (call_site or has_library_frame or accepts_any_caller)
    return None if is_internal else tuple(call_site)


_AUDIT_HANDLERS: dict[str, Callable[..., None]] = {
    "open": lambda path, _mode, flags: _report_path("write" if flags & _WRITE_FLAGS else "read", path),
    "os.rename": lambda _source, target, *_: _report_path("write", target),
    "exec": _handle_exec,
    "os.listdir": _handle_listing,
    "os.scandir": _handle_listing,
    "glob.glob/2": lambda pattern, _recursive, directory, _descriptor: _report_pattern(directory, pattern),
    "pathlib.Path.glob": _report_pattern,
    "sqlite3.connect": lambda path: _report_path("probe", path),
    "ctypes.dlopen": lambda path: _report_path("probe", path) if os.path.isfile(path) else None,
    "subprocess.Popen": _handle_subprocess,
}

"""Classifying paths by owner, and detecting that a file has been modified."""

import os
import re
import stat
import sysconfig
from functools import lru_cache
from typing import Literal

type Signature = tuple[int, ...] | None
"""Changes whenever a regular file is written. None if the path does not exist, and empty for other file types."""

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_STDLIB_PREFIX = sysconfig.get_path("stdlib") + os.sep
_SYSTEM_PREFIXES = ("/proc/", "/sys/", "/dev/fd/", "/dev/std")
_SITE_PACKAGES = re.compile(r"[/\\](site|dist)-packages([/\\]|$)")


@lru_cache(4096)
def classify_path(path: str) -> Literal["fleetlearn", "library", "system", "user"]:
    """Pseudo file names such as `<string>`, which are not absolute, are "system"."""
    if (path + os.sep).startswith(PACKAGE_DIRECTORY + os.sep):
        return "fleetlearn"
    if _SITE_PACKAGES.search(path):
        return "library"
    return "system" if not os.path.isabs(path) or path.startswith((_STDLIB_PREFIX, *_SYSTEM_PREFIXES)) else "user"


def get_signature(path: str) -> Signature:
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    is_regular = stat.S_ISREG(status.st_mode)
    return (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino) if is_regular else ()

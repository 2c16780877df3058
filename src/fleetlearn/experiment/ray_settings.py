"""What Ray must be told while a cluster is started or joined."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from secrets import token_hex

_LEAVES_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # on Linux too


@contextmanager
def ray_configured(is_local: bool) -> Iterator[None]:
    """Left alone, a local cluster runs the code of anyone on the network. The user's own variables and cluster stay."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not is_local or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        yield
        return
    wanted = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token_hex(),
        "RAY_worker_niceness": "0",
        _LEAVES_LOOPBACK: "0",
    }
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    _have_ray_read_its_environment()
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
        _have_ray_read_its_environment()


def _have_ray_read_its_environment() -> None:
    """By itself it does so only as it is imported."""
    if ray := sys.modules.get("ray"):
        ray._raylet.Config.initialize("")
        constants = ray._private.ray_constants
        constants.ENABLE_RAY_CLUSTER = constants.env_bool(_LEAVES_LOOPBACK, not constants.IS_WINDOWS_OR_OSX)

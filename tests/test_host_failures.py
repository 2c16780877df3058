"""A killed parent process leaves nothing behind, and an unwritable cache stops nothing."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from fleetlearn import cache, cache_location, files
from fleetlearn.world.maps import open_map
from tests.processes import is_running, wait_until

PARENT_SCRIPT = """
from types import SimpleNamespace
from fleetlearn.world.sumo_process import in_child

with in_child("blocking_child", {}, SimpleNamespace(name="map"), lambda fraction: None):
    pass
"""
CHILD_MODULE = """
import os, pathlib, time
pathlib.Path("pid.tmp").write_text(str(os.getpid()))
os.rename("pid.tmp", "pid")
time.sleep(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("send_signal", "signal_name"), [("kill", "SIGKILL"), ("killpg", "SIGTERM")])
def test_sumo_child_and_its_directory_end_with_a_killed_parent(send_signal, signal_name, tmp_path):
    Path("blocking_child.py").write_text(CHILD_MODULE)
    (temporary_directory := tmp_path / "temporary").mkdir()
    python_path = os.pathsep.join([str(tmp_path), str(Path(cache.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": python_path, "TMPDIR": str(temporary_directory)}
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], env=environment, process_group=0) as parent:
        wait_until(Path("pid").exists)
        assert any(temporary_directory.iterdir())
        getattr(os, send_signal)(parent.pid, getattr(signal, signal_name))
    wait_until(lambda: not is_running(Path("pid").read_text()) and not any(temporary_directory.iterdir()))


def test_cache_that_cannot_be_created_is_bypassed(tmp_path, monkeypatch, caplog):
    Path("file").touch()  # permissions would not stop root
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(files, "_REMEMBERED_FROM_BYTES", 0)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"})

    assert cache.cached("test", 1, lambda: {"x": np.arange(3)})["x"].tolist() == [0, 1, 2]
    assert "<edge " in open_map("town").network.read_text()
    assert files.digest(Path("file")).startswith("e3b0c442")
    cache_location.redirect_numba_cache()
    assert Path(os.environ["NUMBA_CACHE_DIR"]).parent == open_map("town").network.parent
    assert caplog.text.count("XDG_CACHE_HOME") == 1


def test_full_cache_keeps_no_partial_file(tmp_path, monkeypatch):
    def write_partially(path, **_arrays):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(np, "savez", write_partially)
    assert cache.cached("test", 1, lambda: {"x": np.arange(3)})["x"].tolist() == [0, 1, 2]
    assert not any(Path("fleetlearn").iterdir())

import hashlib
import os
import time
from pathlib import Path

from fleetlearn import files


def test_a_large_file_is_hashed_once_and_again_after_an_edit_that_hides_its_time(monkeypatch):
    path, hashed, real = Path("large"), [], files._hash
    monkeypatch.setattr(files, "_hash", lambda path: hashed.append(path) or real(path))
    for content in (b"a" * 9_000_000, b"b" * 9_000_000):
        path.write_bytes(content)
        os.utime(path, (1000, 1000))
        time.sleep(0.05 if path.stat().st_ctime_ns % 10**9 else 2.1)
        assert files.digest(path) == files.digest(path) == hashlib.sha256(content).hexdigest()
    assert len(hashed) == 2

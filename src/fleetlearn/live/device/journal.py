"""Files of lines that cannot fill the disk."""

import io
import os
from collections import deque
from pathlib import Path

MAX_JOURNAL_BYTES = 32_000_000


class Journal(io.StringIO):
    """Lines that gather in memory until they are saved. A full file takes the place of the older one."""

    def __init__(self, path: Path, has_header: bool = False) -> None:
        super().__init__()
        self._path, self._header = path, None if has_header else ""
        self._unsaved: deque[str] = deque()

    def set_aside(self) -> None:
        """Hand the lines so far to `save`, which another thread may call. At most a file's worth waits."""
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        if self._header is None:
            header, _, text = text.partition("\n")
            self._header = f"{header}\n"
        if sum(map(len, self._unsaved.copy())) < MAX_JOURNAL_BYTES:
            self._unsaved.append(text)

    def save(self) -> None:
        """What the disk does not take waits for the next call."""
        while self._unsaved:
            self._append(self._unsaved[0])
            self._unsaved.popleft()

    def _append(self, text: str) -> None:
        if self._path.exists() and self._path.stat().st_size > MAX_JOURNAL_BYTES:
            self._path.replace(self._path.with_stem(f"{self._path.stem}-older"))
        with self._path.open("a+b") as file:
            if not (size := file.tell()):
                text = f"{self._header}{text}"
            elif os.pread(file.fileno(), 1, size - 1) != b"\n":  # a power cut left half a line
                text = f"\n{text}"
        try:
            with self._path.open("ab") as file:
                file.write(text.encode())
        except OSError:
            os.truncate(self._path, size)  # or the lines that did fit would be written twice
            raise

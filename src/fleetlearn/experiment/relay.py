"""JSON messages from a child process to its parent, including the child's log records."""

import json
import logging
import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

_LOG = "log"
_RECORD_FIELDS = ("name", "levelno", "levelname", "pathname", "filename", "module", "lineno", "funcName")


class Relay(logging.Handler):
    """The child's end of the connection."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._pid, self._send_lock = connection, os.getpid(), threading.Lock()

    def send(self, message_type: str, *fields: object) -> None:
        with self._send_lock:
            self._connection.send_bytes(json.dumps([message_type, *fields]).encode())

    def capture_logging(self) -> None:
        """Replace this process's log handlers, so that the parent's handlers get each record once."""
        for logger in list(logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger):
                logger.handlers, logger.propagate = [], True
        logging.root.handlers = [self]

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() == self._pid:
                fields = {name: getattr(record, name) for name in _RECORD_FIELDS}
                self.send(_LOG, fields | {"msg": self.format(record)})
            else:  # the writes of a forked descendant could interleave with this process's
                print(self.format(record), file=sys.stderr)
        except Exception:
            self.handleError(record)


def receive_message(connection: Connection) -> list[Any] | None:
    """Return the next message's type and fields, or None once the child has exited.

    A log record goes to this process's handlers, and is returned as an empty list.
    """
    try:
        message: list[Any] = json.loads(connection.recv_bytes())
    except EOFError, OSError:  # the second if the child was killed in the middle of a message
        return None
    if message[0] != _LOG:
        return message
    record = logging.makeLogRecord(message[1])
    logging.getLogger(record.name).handle(record)
    return []

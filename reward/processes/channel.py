"""Messages between the driver and a pool worker: pickles, each after its length."""

import pickle
import socket
import struct
from collections.abc import Iterator
from typing import Any

_LENGTH = struct.Struct("!Q")
_CHUNK = 2**18


def pack(message: Any) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


class Inbox:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()

    def read(self) -> list[Any]:
        """Read once, and give the messages that are now whole. Raises EOFError if the other side has gone."""
        try:
            data = self._connection.recv(_CHUNK)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._buffer += data
        return list(self._whole_messages())

    def _whole_messages(self) -> Iterator[Any]:
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            yield pickle.loads(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]

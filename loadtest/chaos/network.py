"""Relays on loopback between the nodes of a cluster, which can cut one node off from the others."""

import re
import socket
import threading
from contextlib import suppress

_HOST = "127.0.0.1"
# Each end of a route says who it is in its first lines.
_SERVER_NAME = re.compile(rb'"server_name":"([^"]+)"')
_GREETING_BYTES = 4096


class Network:
    """Bytes to and from the node that is cut off are held back, as on a dead link, until it is joined again."""

    def __init__(self) -> None:
        self._listeners: list[socket.socket] = []
        self._cut_off = b""
        self._changed = threading.Condition()

    def relay_to(self, port: int) -> int:
        """Returns the port to use in place of `port`."""
        self._listeners.append(listener := socket.create_server((_HOST, 0)))
        threading.Thread(target=self._accept, args=(listener, port), daemon=True).start()
        return int(listener.getsockname()[1])

    def cut_off(self, node: str) -> None:
        with self._changed:
            self._cut_off = node.encode()
            self._changed.notify_all()

    def heal(self) -> None:
        self.cut_off("")

    def close(self) -> None:
        self.heal()
        for listener in self._listeners:
            _hang_up(listener)
            listener.close()

    def _accept(self, listener: socket.socket, port: int) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(listener.accept()[0], port), daemon=True).start()

    def _relay(self, caller: socket.socket, port: int) -> None:
        with caller, suppress(OSError), socket.create_connection((_HOST, port)) as callee:
            ends: set[bytes] = set()
            back = threading.Thread(target=self._copy, args=(callee, caller, ends), daemon=True)
            back.start()
            self._copy(caller, callee, ends)
            back.join()

    def _copy(self, source: socket.socket, sink: socket.socket, ends: set[bytes]) -> None:
        greeting = b""
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if len(greeting) < _GREETING_BYTES and not _SERVER_NAME.search(greeting):
                    greeting += data
                    ends.update(_SERVER_NAME.findall(greeting)[:1])
                with self._changed:
                    self._changed.wait_for(lambda: self._cut_off not in ends)
                sink.sendall(data)
        _hang_up(source)
        _hang_up(sink)


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)

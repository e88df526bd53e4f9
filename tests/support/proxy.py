"""A TCP proxy on loopback that simulates network failures."""

import contextlib
import socket
import threading
import time

from msgspec.structs import replace

from conduit.model.invitation_code import parse_invitation_code


class Proxy:
    def __init__(self, port):
        self._upstream_address = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        self.blocked = False
        """While set, new connections are closed at once."""
        self.bytes_per_second = None
        """While set, the rate limit of each direction of each connection."""
        self._sockets = set()
        self._black_holed = set()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def cut(self):
        """Close every connection, so that both ends see the end of the stream."""
        for connection in list(self._sockets):
            _shut_down(connection)

    def black_hole(self):
        """Discard all further data and closes on open connections, as an expired NAT entry does."""
        self._black_holed |= set(self._sockets)

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay_connection, args=[client], daemon=True).start()

    def _relay_connection(self, client):
        with client, socket.socket() as upstream:
            if self.blocked or upstream.connect_ex(self._upstream_address):
                return
            self._sockets |= {client, upstream}
            reverse_thread = threading.Thread(
                target=self._forward, args=[upstream, client], daemon=True
            )
            reverse_thread.start()
            self._forward(client, upstream)
            reverse_thread.join()
            self._sockets -= {client, upstream}

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                if source not in self._black_holed:
                    sink.sendall(data)
                if rate := self.bytes_per_second:
                    time.sleep(len(data) / rate)
        if source not in self._black_holed:
            _shut_down(sink)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut_down(self._listener)
        self._listener.close()
        self.cut()


def _shut_down(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def join_directly(joiner, listener):
    """Pair two nodes over a direct link that runs through a proxy, and yield the proxy."""
    code = parse_invitation_code(listener.call("invite", listen="127.0.0.1:0")["code"])
    with Proxy(int(code.addresses[0].rpartition(":")[2])) as proxy:
        joiner.call("join", code=str(replace(code, addresses=[f"ws://127.0.0.1:{proxy.port}"])))
        yield proxy

"""The Unix domain socket between clients and the node.

The CLI imports this module on every run. Importing `socket` takes longer than a whole send, so
the blocking functions use `_socket`.
"""

import _socket
import errno
import os
lazy import asyncio
lazy import socket
lazy from collections.abc import Callable

lazy from websockets.sync.client import ClientConnection, unix_connect

type BlockingSocket = _socket.socket

MAX_SOCKET_PATH_BYTES = 100  # The kernel's limit is 104 bytes on macOS, and 108 on Linux.
_SEND_BUFFER_BYTES = 1024 * 1024

# Seatbelt, Landlock and seccomp filters use the first two, and systemd's sandbox the others.
_DENIAL_ERRNOS = (errno.EPERM, errno.EACCES, errno.EAFNOSUPPORT, errno.ENOSYS)


def get_short_socket_directory() -> str:
    """Return this user's directory for sockets whose usual path exceeds the kernel's limit."""
    return f"/tmp/conduit-{os.getuid()}"


def is_access_denied(error: OSError) -> bool:
    """Return whether `error` means that a sandbox or file permission forbids the socket call."""
    return error.errno in _DENIAL_ERRNOS


def connect_socket(path: str) -> BlockingSocket:
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.connect(path)
    except BaseException:
        connection.close()
        raise
    return connection


def connect_websocket(path: str, timeout: float) -> ClientConnection:
    """Open a blocking WebSocket connection to another program's local socket."""
    return unix_connect(path, compression=None, open_timeout=timeout)


def enlarge_send_buffer(transport: asyncio.BaseTransport) -> None:
    """Let several large lines be in transit, so that they share a commit. The kernel may cap it."""
    if connection := transport.get_extra_info("socket"):
        connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _SEND_BUFFER_BYTES)


async def attach_protocol[P: asyncio.Protocol](
    connection: BlockingSocket, create_protocol: Callable[[], P]
) -> P:
    """Transfer `connection` to the running event loop, and return its protocol."""
    _, protocol = await asyncio.get_running_loop().create_unix_connection(
        create_protocol, sock=socket.socket(fileno=connection.detach())
    )
    return protocol


async def start_socket_server(
    path: str, create_protocol: Callable[[], asyncio.Protocol]
) -> asyncio.Server:
    """Listen on `path`, for this user only. The caller must hold the lock that guards `path`."""
    if os.path.lexists(path):
        os.unlink(path)
    server = await asyncio.get_running_loop().create_unix_server(
        create_protocol, path, backlog=1024
    )
    os.chmod(path, 0o600)
    return server

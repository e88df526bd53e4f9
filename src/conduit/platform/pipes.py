"""Copying bytes between a socket and this process's stdin and stdout."""

import os
import select

_STDIN, _STDOUT = 0, 1
_READ_BYTES = 1 << 18


def forward_stdio(socket_descriptor: int) -> None:
    """Copy in both directions until stdin or the socket reaches its end.

    Neither direction blocks the other, since two full pipes would deadlock.
    """
    sinks = {_STDIN: socket_descriptor, socket_descriptor: _STDOUT}
    buffers = {socket_descriptor: b"", _STDOUT: b""}
    for descriptor in (_STDIN, _STDOUT, socket_descriptor):
        os.set_blocking(descriptor, False)
    while True:
        readable, writable, _ = select.select(
            [source for source, sink in sinks.items() if not buffers[sink]],
            [sink for sink in buffers if buffers[sink]],
            [],
        )
        for sink in writable:
            buffers[sink] = buffers[sink][os.write(sink, buffers[sink]) :]
        for source in readable:
            buffers[sinks[source]] = os.read(source, _READ_BYTES)
            if not buffers[sinks[source]]:
                return

"""Child processes that run untrusted computations under CPU and memory limits.

Requests and responses are single lines on a socket pair. The kernel enforces the limits, so they
hold for native code that Python cannot interrupt.
"""

import atexit
import contextlib
import resource
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from conduit.platform.spawning import get_module_command

_STALL_TIMEOUT_SECONDS = 30.0  # Wall time. Only a child that is stopped or starved reaches it.
_SLOW_CPU_SECONDS = 0.02
_SLOW_MARKER = bytes([signal.SIGVTALRM])  # Precedes the response to a slow request.
_MAX_BACKGROUND_CHILDREN = 2


class ResourceLimitError(Exception):
    """The child exceeded a limit, or crashed, while it processed a request."""


type Outcome = bytes | ResourceLimitError | OSError
"""A response line, or why there is none. With `OSError`, the child did not start or stalled."""


class _Child:
    """One process, which handles one request at a time."""

    def __init__(self, module: str) -> None:
        self._connection, child_end = socket.socketpair()
        with child_end:
            self._process = subprocess.Popen(
                get_module_command(module),
                stdin=child_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent. The child exits on EOF.
            )
        self._connection.settimeout(_STALL_TIMEOUT_SECONDS)
        atexit.register(self._process.kill)

    def send(self, line: bytes) -> bytes:
        """Send a request. Return the first byte of the output, or b"" if the child exited."""
        with contextlib.suppress(ConnectionError):
            self._connection.sendall(line)
            return self._connection.recv(1, socket.MSG_PEEK)
        return b""

    def receive(self) -> bytes:
        """Return the response line, or b"" if the child exited."""
        response = b""
        with contextlib.suppress(ConnectionError):
            while block := self._connection.recv(65536):
                if (response := response + block).endswith(b"\n"):
                    return response.removeprefix(_SLOW_MARKER)
        return b""

    def stop(self) -> int:
        """Kill and reap the process, and return its exit status."""
        atexit.unregister(self._process.kill)
        self._connection.close()
        self._process.kill()
        return self._process.wait()


class Sandbox:
    """Runs `python -m module` on demand. That module must call `serve_requests`.

    The caller waits for a request's first `_SLOW_CPU_SECONDS`. A slower one continues in the
    background, and another child takes the next request.
    """

    def __init__(self, module: str) -> None:
        self._module = module
        self._lock = threading.Lock()
        self._idle_child: _Child | None = None
        self._background_count = 0
        self._backlog: deque[tuple[bytes, Future[Outcome]]] = deque()

    def submit(self, request: bytes, cpu_seconds: float, *, is_blocking: bool) -> Future[Outcome]:
        """Return a future that is done, unless `request` is slow and `is_blocking` is False.

        `request` must not contain a newline.
        """
        line, future = b"%f %b\n" % (cpu_seconds, request), Future[Outcome]()
        with self._lock:
            child, self._idle_child = self._idle_child, None
        outcome = self._run(line, child, stops_if_slow=not is_blocking)
        if isinstance(outcome, _Child):
            self._continue_in_background(line, outcome, future)
        else:
            future.set_result(outcome)
        return future

    def _run(
        self,
        line: bytes,
        child: _Child | None,
        *,
        is_sent: bool = False,
        stops_if_slow: bool = False,
    ) -> Outcome | _Child:
        """Run `line` on `child`, or on a new one. With `stops_if_slow`, return a busy child."""
        is_reused = child is not None
        try:
            child = child or _Child(self._module)
            if not is_sent and child.send(line) == _SLOW_MARKER and stops_if_slow:
                return child
            if response := child.receive():
                self._keep_idle(child)
                return response
        except BaseException as error:
            if child:
                child.stop()  # Its late response would answer the next request.
            if isinstance(error, OSError):
                return error
            raise
        if child.stop() == -signal.SIGPROF or not is_reused:
            return ResourceLimitError()
        # A reused child may have been killed while idle, or be full of cached data.
        return self._run(line, None, stops_if_slow=stops_if_slow)

    def _continue_in_background(self, line: bytes, child: _Child, future: Future[Outcome]) -> None:
        with self._lock:
            if self._background_count < _MAX_BACKGROUND_CHILDREN:
                self._background_count += 1
                arguments = (line, child, future)
                threading.Thread(target=self._run_backlog, args=arguments, daemon=True).start()
            else:
                child.stop()
                self._backlog.append((line, future))
        with contextlib.suppress(OSError):  # So that the next request does not wait for a start.
            self._keep_idle(_Child(self._module))

    def _run_backlog(self, line: bytes, child: _Child | None, future: Future[Outcome]) -> None:
        """Finish the request that `child` is running, and then those that wait for a thread."""
        while True:
            outcome = self._run(line, child, is_sent=child is not None)
            assert not isinstance(outcome, _Child)
            future.set_result(outcome)
            with self._lock:
                if not self._backlog:
                    self._background_count -= 1
                    return
                (line, future), child = self._backlog.popleft(), None

    def _keep_idle(self, child: _Child) -> None:
        with self._lock:
            surplus, self._idle_child = self._idle_child, child
        if surplus:
            surplus.stop()


def serve_requests(handle_request: Callable[[bytes], bytes], max_memory_bytes: int) -> None:
    """The child's main loop, which ends when the parent closes the socket."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS, or a hard limit that is already lower.
        resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The default action terminates the process.
    signal.signal(signal.SIGVTALRM, lambda *_: None)
    with socket.socket(fileno=0) as connection:
        # Python's C-level handler writes the signal's number there, even during native code.
        connection.setblocking(False)
        signal.set_wakeup_fd(connection.fileno())
        connection.setblocking(True)
        for line in connection.makefile("rb"):
            cpu_seconds, _, request = line.partition(b" ")
            signal.setitimer(signal.ITIMER_PROF, float(cpu_seconds))
            signal.setitimer(signal.ITIMER_VIRTUAL, _SLOW_CPU_SECONDS)
            response = handle_request(request)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.sendall(response + b"\n")

"""Connecting to the node, and starting, replacing or stopping it.

The CLI imports this module on every run, so it uses only the standard library.
"""

import json
import os
import time

from conduit import __version__
from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.platform.local_socket import BlockingSocket, connect_socket, is_access_denied
lazy from conduit.model.tracing import TRACEPARENT_VARIABLE
lazy from conduit.platform.locks import (
    acquire_lock,
    is_lock_released,
    read_lock_holder,
    wait_for_lock,
)
lazy from conduit.platform.process_groups import PROCESS_TAG_VARIABLE
lazy from conduit.platform.spawning import get_module_command, replace_process, start_daemon

_START_TIMEOUT_SECONDS = 30.0
_GREETING_TIMEOUT_SECONDS = 15.0
_UNKNOWN_HOLDER_TIMEOUT_SECONDS = 2.0
_POLL_INTERVAL_SECONDS = 0.01


def connect(home: Home) -> BlockingSocket:
    """Return a connection to a node at least as new as this client, starting one if necessary."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while (connection := _connect_to_current_version(home)) is None:
        home.create()
        start_lock = wait_for_lock(home.start_lock)
        try:
            if connection := _connect_to_current_version(home):  # Another client started it.
                break
            if _is_locked_by_local_node(home):  # It is starting or stopping.
                time.sleep(_POLL_INTERVAL_SECONDS)
            else:
                _start_node(home)
        finally:
            os.close(start_lock)
        if time.monotonic() > deadline:
            raise _create_unresponsive_error(home)
    return connection


def reconnect(home: Home) -> BlockingSocket | None:
    """Like `connect`, but return None while the node is stopped by `conduit down`."""
    if not os.path.isdir(home.run):
        raise ConduitError(ErrorCode.BAD_HOME, f"{home.path} was deleted.")
    return _connect_to_current_version(home) if os.path.exists(home.stopped) else connect(home)


def connect_without_starting(home: Home) -> BlockingSocket:
    """Return a connection to the running node, of any version. Raise if none runs."""
    if greeting := _read_greeting(home):
        return greeting[0]
    cause = f"The node of {home.path} is not running."
    raise ConduitError(ErrorCode.NODE_UNAVAILABLE, cause, hint="Start it with: conduit up")


def run_in_foreground(home: Home, drain_seconds: float) -> None:
    """Take over from a node that a client started, and replace this process with the new node."""
    home.create()
    foreground_lock = acquire_lock(home.foreground_lock, wait=False)
    if foreground_lock is None:
        cause = f"Another node already runs in {home.path}."
        raise ConduitError(ErrorCode.NODE_FAILED, cause, hint="Stop it first: conduit down")
    start_lock = wait_for_lock(home.start_lock)  # So that no client starts a node meanwhile.
    _stop_for_takeover(home)
    locks = (start_lock, foreground_lock)
    argv = get_module_command("conduit.node", "--foreground", str(drain_seconds), *map(str, locks))
    replace_process(argv, _get_node_environment(home), locks)


def _stop_for_takeover(home: Home) -> None:
    """Stop the node that a client started, and leave its handlers running for the next one."""
    if greeting := _read_greeting(home):
        connection, version = greeting
        connection.close()
        if _parse_version(version) > _parse_version(__version__):
            cause = f"The node of {home.path} runs conduit {version}, which is newer."
            raise ConduitError(ErrorCode.NODE_FAILED, cause, hint="Upgrade this installation.")
        stop(home, replacing=True)


def stop(home: Home, *, replacing: bool = False) -> bool:
    """Stop the node and wait until it has exited. Return False if none was running."""
    greeting = _read_greeting(home)
    if greeting is None:
        if os.path.isdir(home.run) and not replacing:
            _is_locked_by_local_node(home)  # Raises if the node runs on another machine.
            open(home.stopped, "w").close()  # Handlers that outlived a crash must not restart it.
        return False
    connection, _ = greeting
    try:
        connection.sendall(json.dumps({"type": "stop", "replacing": replacing}).encode() + b"\n")
        while connection.recv(65536):
            pass
    except TimeoutError:
        raise _create_unresponsive_error(home) from None
    except ConnectionError:
        pass
    finally:
        connection.close()
    deadline = time.monotonic() + _GREETING_TIMEOUT_SECONDS
    while (node_lock := acquire_lock(home.node_lock, wait=False)) is None:
        if os.path.exists(home.socket):  # A new node has already acquired the lock.
            return True
        if time.monotonic() > deadline:
            raise _create_unresponsive_error(home)
        time.sleep(_POLL_INTERVAL_SECONDS)
    os.close(node_lock)
    return True


def create_access_denied_error(home: Home, error: OSError) -> ConduitError:
    return ConduitError(
        ErrorCode.ACCESS_DENIED,
        f"Access to the node's socket {home.socket} is denied ({error.strerror}), "
        "most likely by a sandbox.",
        hint="Use conduit's MCP tools, which run outside the sandbox (`conduit install` sets them "
        "up), or allow that socket in the sandbox's settings.",
    )


def create_start_error(error: OSError) -> ConduitError:
    return ConduitError(ErrorCode.NODE_FAILED, f"The node cannot start: {error}.")


def _connect_to_current_version(home: Home) -> BlockingSocket | None:
    """Return a connection to the running node. Stop it and return None if it is older."""
    greeting = _read_greeting(home)
    if greeting is None:
        return None
    connection, version = greeting
    if version == __version__ or _parse_version(version) >= _parse_version(__version__):
        return connection
    connection.close()
    stop(home, replacing=True)
    return None


def _read_greeting(home: Home) -> tuple[BlockingSocket, str] | None:
    """Return a connection and the node's version, or None if no node is listening."""
    home.check_owner()
    connection = None
    try:
        connection = connect_socket(home.socket)
        connection.settimeout(_GREETING_TIMEOUT_SECONDS)
        line = b""
        while not line.endswith(b"\n"):
            if not (data := connection.recv(4096)):
                raise ConnectionResetError
            line += data
    except OSError as error:
        if connection:
            connection.close()
        if isinstance(error, TimeoutError):
            raise _create_unresponsive_error(home) from None
        if is_access_denied(error):
            raise create_access_denied_error(home, error) from None
        return None
    return connection, json.loads(line)["data"]["version"]


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdecimal()]


def _is_locked_by_local_node(home: Home) -> bool:
    """Return whether a process on this machine holds the node lock. Raise if another holds it.

    A node records its identity just after it acquires the lock. A holder that has not done so
    within `_UNKNOWN_HOLDER_TIMEOUT_SECONDS`, and does not listen, is not a local node.
    """
    deadline = time.monotonic() + _UNKNOWN_HOLDER_TIMEOUT_SECONDS
    while os.path.exists(home.node_lock) and not is_lock_released(home.node_lock, wait=False):
        holder = read_lock_holder(home.node_lock)
        if holder and holder.is_running_locally:
            return True
        if greeting := _read_greeting(home):
            greeting[0].close()
            return True
        other_hostname = holder.hostname if holder and holder.is_on_another_host else ""
        if other_hostname or time.monotonic() > deadline:
            machine = f"another machine, {other_hostname}" if other_hostname else "another machine"
            raise ConduitError(
                ErrorCode.BAD_HOME,
                f"{home.path} is locked by a node on {machine}, as happens with a home on NFS.",
                hint="Each machine needs its own home: set CONDUIT_HOME to a local directory.",
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
    return False


def _get_node_environment(home: Home) -> dict[str, str]:
    """The node outlives the command that starts it, so it must not inherit that one's identity."""
    excluded = ("CONDUIT_AGENT", "CONDUIT_REQUEST_ID", PROCESS_TAG_VARIABLE, TRACEPARENT_VARIABLE)
    environment = {name: value for name, value in os.environ.items() if name not in excluded}
    return environment | {"CONDUIT_HOME": home.path}


def _start_node(home: Home) -> None:
    argv = get_module_command("conduit.node", "--detach")
    output = start_daemon(argv, _get_node_environment(home))
    last_line = output.strip().rpartition("\n")[2]
    if last_line.startswith('{"code"'):
        raise ConduitError.from_json(json.loads(last_line))
    if last_line and not os.path.exists(home.socket):
        raise ConduitError(ErrorCode.NODE_FAILED, f"The node cannot start: {last_line}")


def _create_unresponsive_error(home: Home) -> ConduitError:
    return ConduitError(
        ErrorCode.NODE_UNRESPONSIVE,
        f"The node at {home.socket} does not respond.",
        hint="If it was suspended, resume it. Otherwise kill the `conduit.node` process, which is "
        f"safe, and see {home.log}.",
    )

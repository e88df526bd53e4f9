"""Starting a turn in an idle Codex session."""

import json
import subprocess
import uuid
from itertools import count
from typing import Any

from conduit import __version__
from conduit.hosts.session import HostSession
from conduit.platform.local_socket import connect_websocket

_TIMEOUT_SECONDS = 30


def queue_codex_turn(session: HostSession, text: str) -> None:
    """Queue `text` as the next prompt. The node detects a failure, since no turn follows."""
    assert session.host
    socket_path = session.host.directory / "app-server-control/app-server-control.sock"
    if session.is_daemon and socket_path.exists():
        _queue_through_daemon(str(socket_path.resolve()), session.session_key, text)
        return
    command = [session.process.get_executable(), "queue", "--thread", session.session_key]
    subprocess.run([*command, "--message", text], timeout=_TIMEOUT_SECONDS, check=False)


def _queue_through_daemon(socket_path: str, thread_id: str, text: str) -> None:
    """Unlike `codex queue`, this also starts the item when an interrupt has paused the queue."""
    with connect_websocket(socket_path, _TIMEOUT_SECONDS) as connection:
        request_ids = count()

        def call(method: str, **params: Any) -> Any:
            request_id = next(request_ids)
            connection.send(json.dumps({"id": request_id, "method": method, "params": params}))
            while (response := json.loads(connection.recv(_TIMEOUT_SECONDS))).get(
                "id"
            ) != request_id:
                pass
            return response.get("result")

        client = {"name": "conduit", "version": __version__}
        call("initialize", clientInfo=client, capabilities={"experimentalApi": True})
        connection.send(json.dumps({"method": "initialized"}))
        added = call(
            "thread/queue/add",
            threadId=thread_id,
            input=[{"type": "text", "text": text}],
            clientUserMessageId=str(uuid.uuid4()),
        )
        if added:  # The next call fails harmlessly if the item has already started.
            submission_id = added["queuedSubmission"]["id"]
            call("thread/queue/start", threadId=thread_id, queuedSubmissionId=submission_id)

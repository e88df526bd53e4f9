"""An A2A client and an outside A2A agent, both built on the official SDK."""

import asyncio
import contextlib
import json
import socket
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import uvicorn
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    AgentSkill,
    Message,
    Part,
    Role,
    SendMessageConfiguration,
    SendMessageRequest,
    TaskState,
)
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from tests.support.nodes import TIMEOUT_SECONDS, wait_until

_TLS = httpx.create_ssl_context()  # Shared, because it is slow to build for each client.


class FrontEndProcess:
    """A running `conduit a2a`."""

    def __init__(self, node, *args):
        self.process = node.start().spawn("a2a", *args)
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        self.url, self.token = (json.loads(line)[key] for key in ("url", "token"))

    def open_http(self, *, token=True):
        headers = {"Authorization": f"Bearer {self.token}"} if token and self.token else {}
        options = {"verify": _TLS, "trust_env": False, "timeout": TIMEOUT_SECONDS}
        return httpx.AsyncClient(base_url=self.url, headers=headers, **options)

    @contextlib.asynccontextmanager
    async def open_client(self, agent="", binding="JSONRPC", *, streaming=False):
        async with self.open_http() as http:
            config = ClientConfig(
                httpx_client=http, streaming=streaming, supported_protocol_bindings=[binding]
            )
            yield await create_client(f"{self.url}/{agent}", config)

    def stop(self):
        self.process.terminate()
        _, errors = self.process.communicate(timeout=TIMEOUT_SECONDS)
        assert (self.process.returncode, errors) == (0, ""), errors


def build_request(*parts, wait=True, method=None, **fields):
    """Each str becomes a text part, and each dict a data part."""
    converters = {str: lambda text: Part(text=text), dict: new_data_part, Part: lambda part: part}
    fields.setdefault("message_id", uuid.uuid4().hex)
    message = Message(
        role=Role.ROLE_USER,
        parts=[converters[type(part)](part) for part in parts],
        metadata={"method": method} if method else None,
        **fields,
    )
    configuration = SendMessageConfiguration(return_immediately=not wait)
    return SendMessageRequest(message=message, configuration=configuration)


async def send_message(client, *parts, **options):
    [response] = [event async for event in client.send_message(build_request(*parts, **options))]
    return response.task if response.HasField("task") else response.message


class OutsideAgent(AgentExecutor):
    """An outside agent, whose behaviour is selected by the first word of a message."""

    def __init__(self, binding="JSONRPC", *, streaming=True, token="", advertised_url=""):
        self.received = []
        self.release = threading.Event()
        self.forced_status = None  # An HTTP status that replaces every response.
        self.intercept = lambda request: None  # May return a response that replaces the real one.
        self.http_requests = []
        self._token = token
        self._store = InMemoryTaskStore()
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        interface = AgentInterface(
            url=advertised_url or self.url, protocol_binding=binding, protocol_version="1.0"
        )
        skill = AgentSkill(
            id="forecast",
            name="F",
            description="Tells the weather.",
            tags=["sky"],
            examples=["Oslo"],
        )
        self.card = AgentCard(
            name="Weather",
            description="Knows the sky.",
            version="1",
            supported_interfaces=[interface],
            capabilities=AgentCapabilities(streaming=streaming),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[skill],
        )
        self._thread = None

    @property
    def texts(self):
        return [message.parts[0].text for message in self.received]

    def start(self):
        handler = DefaultRequestHandler(self, self._store, self.card)
        routes = create_agent_card_routes(self.card) + create_jsonrpc_routes(handler, "/")
        self._app = Starlette(routes=routes + create_rest_routes(handler))
        config = uvicorn.Config(
            self._handle_http,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            timeout_graceful_shutdown=0,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._socket.dup()],))
        self._thread.start()
        wait_until(lambda: self._server.started)
        return self

    def stop(self):
        """Refuse connections, but keep the port."""
        if self._thread:
            self._server.should_exit = True
            self._thread.join()
            self._thread, address = None, self._socket.getsockname()
            self._socket.close()
            self._socket = socket.socket()
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)

    def clear_tasks(self):
        self._store = InMemoryTaskStore()

    def close(self):
        self.stop()
        self._socket.close()

    async def _handle_http(self, scope, receive, send):
        self.http_requests.append(request := Request(scope))
        refused = self._token and request.headers.get("authorization") != f"Bearer {self._token}"
        status = 401 if refused else self.forced_status
        response = Response(status_code=status) if status else self.intercept(request)
        await (response or self._app)(scope, receive, send)

    async def execute(self, context, event_queue):
        self.received.append(message := context.message)
        text = context.get_user_input()
        word = text.partition(" ")[0]
        if word == "mute":
            await self._wait_for_release()
        if word in ("direct", "mute"):
            await event_queue.enqueue_event(new_text_message(text.upper()))
            return
        if word == "crash":
            raise RuntimeError("out of coffee")
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(message))
        await self._run_task(task, word, message)

    async def _run_task(self, task, word, message):
        def build_message(text):
            return task.new_agent_message([Part(text=text)])

        if word == "ask":
            return await task.requires_input(build_message("Which city?"))
        if word == "choose":  # More choices than a conduit question takes.
            data = {"text": "Which?", "choices": [f"city {index}" for index in range(65)]}
            return await task.requires_input(task.new_agent_message([new_data_part(data)]))
        if word in ("fail", "reject"):
            return await (task.failed if word == "fail" else task.reject)(
                build_message("No sky today.")
            )
        if word == "slow":
            await task.update_status(TaskState.TASK_STATE_WORKING, build_message("Looking up."))
        if word in ("slow", "idle"):
            await self._wait_for_release()
        if word == "chunks":
            await task.add_artifact([Part(text="sun")], "a")
            if message.parts[0].text == "chunks slowly":
                await self._wait_for_release()
            await task.add_artifact([Part(text="ny")], "a", append=True, last_chunk=True)
        else:
            await task.add_artifact(list(message.parts))
        return await task.complete()

    async def _wait_for_release(self):
        while not self.release.is_set():
            await asyncio.sleep(0.01)

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


class WebhookServer(ThreadingHTTPServer):
    """Records each POST as `(path, headers, JSON body)`. The first `failure_count` get a 307."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.posts = []
        self.failure_count = 0
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.failure_count -= 1
        if self.server.failure_count < 0:
            self.server.posts.append((self.path, self.headers, body))
        self.send_response(204 if self.server.failure_count < 0 else 307)
        self.send_header("Location", "/redirected")
        self.end_headers()

    def log_message(self, *args):
        pass

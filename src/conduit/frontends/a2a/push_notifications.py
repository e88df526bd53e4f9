"""Push notifications: a task's webhooks, and the delivery of its changes to them."""

import asyncio
import logging
import os
import re
from contextlib import aclosing, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

import httpx
import msgspec
from a2a.compat.v0_3.conversions import to_compat_task
from a2a.types import StreamResponse, TaskPushNotificationConfig
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict

from conduit.api.responses import Status
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.a2a import task_mapping
from conduit.frontends.a2a.task_service import TaskService
from conduit.links.retry import iter_backoff_delays
from conduit.links.tls import create_client_context
from conduit.model.names import format_list, quote_text
from conduit.platform.files import sync_directory

MAX_WEBHOOKS_PER_TASK = 10
_MAX_ATTEMPTS = 10
_REQUEST_TIMEOUT_SECONDS = 15.0
_MAX_RETRY_DELAY_SECONDS = 120.0
_HEADER_VALUE = re.compile(r"(?:[!-~]+(?: +[!-~]+)*)?")

logger = logging.getLogger(__name__)

type HostAndPort = tuple[str, int | None]


def parse_push_host(text: str) -> HostAndPort:
    """Parse a `--push-host` value, `HOST` or `HOST:PORT`."""
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(f"//{text}")
        if url.host and not re.search(r"[/@?#*\s]", text) and 0 < (url.port or 1) < 65536:
            return url.host, url.port
    raise ConduitError(
        ErrorCode.USAGE,
        f"--push-host {quote_text(text)} is not HOST or HOST:PORT.",
        hint="Write it like hooks.example.com or 127.0.0.1:8000.",
    )


class Webhook(msgspec.Struct):
    """The stored form of one push notification config."""

    agent_address: str
    agent_url: str
    is_legacy: bool  # A 0.3 client created it, and expects 0.3 payloads.
    config_json: dict[str, Any]

    @property
    def config(self) -> TaskPushNotificationConfig:
        return ParseDict(self.config_json, TaskPushNotificationConfig())


class PushNotifier:
    """Posts a task to each of its webhooks when its state changes, at least once.

    A webhook is one file in the home until its task's last state has been posted, so a restarted
    server continues with it.
    """

    def __init__(self, service: TaskService, allowed_hosts: list[HostAndPort]) -> None:
        self._service = service
        self._allowed_hosts = allowed_hosts
        self._directory = Path(service.home.path, "a2a-webhooks", f"as-{service.sender_name}")
        self._watchers: dict[Path, asyncio.Task[None]] = {}
        self._http = httpx.AsyncClient(verify=create_client_context(), trust_env=False)

    def resume(self) -> None:
        """Watch the stored webhooks whose hosts are still allowed."""
        for path, webhook in self._load_webhooks("*").items():
            if self._is_allowed(webhook.config.url):
                self._start_watcher(path, webhook)

    async def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        await asyncio.gather(*self._watchers.values(), return_exceptions=True)
        await self._http.aclose()

    def check_config(self, config: TaskPushNotificationConfig) -> None:
        if not self._is_allowed(config.url):
            hosts = [f"{host}:{port}" if port else host for host, port in self._allowed_hosts]
            raise errors.InvalidParamsError(
                f"The webhook must be an HTTP URL on an allowed host: {format_list(hosts)}. "
                "The server's owner can add one with --push-host."
            )
        if not all(map(_HEADER_VALUE.fullmatch, _build_headers(config).values())):
            raise errors.InvalidParamsError("The token and credentials must be printable ASCII.")

    def _is_allowed(self, url_text: str) -> bool:
        try:
            url = httpx.URL(url_text)
        except httpx.InvalidURL, ValueError:
            return False
        default_port = {"http": 80, "https": 443}.get(url.scheme)
        return default_port is not None and any(
            host == url.host and port in (None, url.port or default_port)
            for host, port in self._allowed_hosts
        )

    def add_webhook(self, webhook: Webhook) -> None:
        """Store and watch `webhook`, in place of any with the same task id and config id."""
        config = webhook.config
        path = self._get_path(config.task_id, config.id)
        if len(self._load_webhooks(config.task_id).keys() - {path}) >= MAX_WEBHOOKS_PER_TASK:
            raise errors.InvalidParamsError(
                f"A task takes at most {MAX_WEBHOOKS_PER_TASK} webhooks. Delete one first."
            )
        temporary_path = path.with_suffix(".tmp")
        try:
            for directory in (self._directory.parent, self._directory):
                directory.mkdir(0o700, exist_ok=True)
            temporary_path.touch(0o600)
            with temporary_path.open("wb") as file:
                file.write(msgspec.json.encode(webhook))
                file.flush()
                os.fsync(file)
            temporary_path.replace(path)
            sync_directory(self._directory)
        except OSError as error:
            raise errors.InternalError(f"Cannot store the webhook: {error.strerror}.") from None
        self._start_watcher(path, webhook)

    def list_configs(self, task_id: str) -> list[TaskPushNotificationConfig]:
        configs = [webhook.config for webhook in self._load_webhooks(task_id).values()]
        return sorted(configs, key=lambda config: config.id)

    def delete_webhook(self, task_id: str, config_id: str) -> None:
        path = self._get_path(task_id, config_id)
        path.unlink(missing_ok=True)
        if watcher := self._watchers.pop(path, None):
            watcher.cancel()

    def _get_path(self, task_id: str, config_id: str) -> Path:
        digest = blake2b(config_id.encode(), digest_size=16).hexdigest()
        return self._directory / f"{task_id}.{digest}.json"

    def _load_webhooks(self, task_id_pattern: str) -> dict[Path, Webhook]:
        webhooks = {}
        for path in self._directory.glob(f"{task_id_pattern}.*.json"):
            with suppress(FileNotFoundError):  # Another server of this home has just deleted it.
                webhooks[path] = msgspec.json.decode(path.read_bytes(), type=Webhook)
        return webhooks

    def _start_watcher(self, path: Path, webhook: Webhook) -> None:
        if previous := self._watchers.get(path):
            previous.cancel()
        self._watchers[path] = asyncio.create_task(self._watch_task(path, webhook))

    async def _watch_task(self, path: Path, webhook: Webhook) -> None:
        backoff = iter_backoff_delays(1, _MAX_RETRY_DELAY_SECONDS)
        while True:
            try:
                status = await self._service.get_task(webhook.agent_address, webhook.config.task_id)
                await self._post_status(path, webhook, status)
                async with aclosing(self._service.iter_updates(status, stream=False)) as updates:
                    async for update in updates:
                        if isinstance(update, Status):
                            await self._post_status(path, webhook, update)
                break
            except ConduitError as error:
                if error.code == ErrorCode.UNKNOWN_MESSAGE:
                    break
                await asyncio.sleep(next(backoff))
        path.unlink(missing_ok=True)
        del self._watchers[path]

    async def _post_status(self, path: Path, webhook: Webhook, status: Status) -> None:
        task, config = task_mapping.build_task(status), webhook.config
        task.artifacts.extend(await task_mapping.build_artifacts(status, webhook.agent_url))
        payload = (
            to_compat_task(task).model_dump(mode="json", by_alias=True, exclude_none=True)
            if webhook.is_legacy
            else MessageToDict(StreamResponse(task=task))
        )
        # A later post supersedes a working state, so only the other states are retried.
        max_attempts = _MAX_ATTEMPTS if task_mapping.ends_turn(status) else 1
        backoff = iter_backoff_delays(0.5, _MAX_RETRY_DELAY_SECONDS)
        for attempt in range(max_attempts):
            await asyncio.sleep(next(backoff) if attempt else 0)
            if not path.exists() or await self._post_payload(config, payload):
                return
        if max_attempts > 1:
            logger.warning("The webhook of task %s failed %d times.", task.id, max_attempts)

    async def _post_payload(self, config: TaskPushNotificationConfig, payload: Any) -> bool:
        """Return whether the webhook accepted `payload`. A redirect is a failure."""
        headers = _build_headers(config)
        with suppress(httpx.HTTPError, TimeoutError):
            async with (
                asyncio.timeout(_REQUEST_TIMEOUT_SECONDS),
                self._http.stream(
                    "POST", config.url, json=payload, headers=headers, timeout=None
                ) as response,
            ):
                return response.is_success
        return False


def _build_headers(config: TaskPushNotificationConfig) -> dict[str, str]:
    headers = {"X-A2A-Notification-Token": config.token} if config.token else {}
    if credentials := config.authentication.credentials:
        headers["Authorization"] = f"{config.authentication.scheme or 'Bearer'} {credentials}"
    return headers

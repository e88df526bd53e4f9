"""`conduit a2a --push-host`, with a webhook on loopback."""

import asyncio

import pytest
from a2a import types as a2a
from a2a.utils import errors

from tests.support.a2a import FrontEndProcess, WebhookServer, build_request, send_message
from tests.support.nodes import TIMEOUT_SECONDS, wait_until


async def test_webhooks_are_restricted_stored_and_retried(nodes):
    node = nodes("laptop")
    desk = node.agent("desk")
    desk.register()
    assert node.run_expecting_error("a2a", "--push-host", "http://a/b")["code"] == "usage"
    with WebhookServer() as webhook, WebhookServer() as forbidden:
        front_end = FrontEndProcess(node, "desk", "--push-host", webhook.host)
        async with front_end.open_client() as client:
            request = build_request("hi", wait=False)
            config = request.configuration.task_push_notification_config
            for url in (f"http://{forbidden.host}", f"http://{webhook.host}@{forbidden.host}", ""):
                config.url = url
                with pytest.raises(errors.InvalidParamsError, match="--push-host"):
                    await anext(client.send_message(request))
            assert desk.inbox() == []
            config.url, config.token = f"http://{webhook.host}/current", "t1"
            config.authentication.scheme, config.authentication.credentials = "Bearer", "t2"
            task_id = (await anext(client.send_message(request))).task.id

            ids = {"task_id": task_id, "id": "deleted"}
            url = f"http://{webhook.host}/deleted"
            created = await client.create_task_push_notification_config(
                a2a.TaskPushNotificationConfig(**ids, url=url)
            )
            get_request = a2a.GetTaskPushNotificationConfigRequest(**ids)
            assert await client.get_task_push_notification_config(get_request) == created
            for _ in range(2):
                await client.delete_task_push_notification_config(
                    a2a.DeleteTaskPushNotificationConfigRequest(**ids)
                )
            with pytest.raises(errors.TaskNotFoundError):
                await client.get_task_push_notification_config(get_request)
            listing = await client.list_task_push_notification_configs(
                a2a.ListTaskPushNotificationConfigsRequest(task_id=task_id)
            )
            assert [item.url for item in listing.configs] == [config.url]
            other_task = await send_message(client, "legacy", wait=False)
        async with front_end.open_http() as http:
            params = {
                "taskId": other_task.id,
                "pushNotificationConfig": {"url": f"http://{webhook.host}/legacy"},
            }
            call = {"jsonrpc": "2.0", "id": 1, "method": "tasks/pushNotificationConfig/set"}
            assert "result" in (await http.post("/", json=call | {"params": params})).json()
        await asyncio.to_thread(front_end.stop)
        modes = {path.stat().st_mode & 0o777 for path in node.home.glob("a2a-webhooks/**")}
        assert modes == {0o700, 0o600}

        for message in desk.inbox(wait=TIMEOUT_SECONDS):
            desk.reply(message, "done")
        webhook.posts, webhook.failure_count = [], 1
        front_end = FrontEndProcess(node, "desk", "--push-host", webhook.host)
        wait_until(lambda: len(webhook.posts) == 2)
        (_, headers, current), (path, _, legacy) = sorted(webhook.posts, key=lambda post: post[0])
        assert (headers["X-A2A-Notification-Token"], headers["Authorization"]) == (
            "t1",
            "Bearer t2",
        )
        assert current["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
        assert current["task"]["artifacts"][0]["parts"] == [{"text": "done"}]
        assert (path, legacy["kind"], legacy["status"]["state"]) == ("/legacy", "task", "completed")
        wait_until(lambda: not list(node.home.glob("a2a-webhooks/*/*")))
        front_end.stop()
        assert forbidden.posts == []

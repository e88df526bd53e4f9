"""An agent for the chaos run. It records each request that it receives, before it acts on it.

Usage: recipient.py NAME RECORD_FILE FORWARD_ADDRESS. NAME is `inbox`, or a key of
`checker.CONCURRENCY`. The agent `forwarder` sends `CHILD_COUNT` requests to FORWARD_ADDRESS for
each one that it handles. `streamer` streams its answer, and `asker` asks the sender a question.
"""

import asyncio
import json
import os
import random
import sys
import time
from contextlib import contextmanager

from conduit import AsyncAgent, ConduitError
from soak import checker

CHILD_COUNT = 3
_MAX_WORK_SECONDS = {"once": 0.2, "retry": 0.2, "pooled": 0.2, "serial": 0.01}


def get_child_id(parent_id, index):
    return f"{parent_id}.child-{index}"


def list_output_chunks(request_id):
    return [f"{request_id} línea {index}\n" for index in range(5)]


class RecordingAgent:
    def __init__(self, name, record_path, forward_address):
        self._name = name
        self._forward_address = forward_address
        self._agent = AsyncAgent(name)
        self._record_file = os.open(record_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._running_count = 0

    async def run(self):
        if self._name == "inbox":
            await self._collect()
        self._agent.handle(self._stream if self._name == "streamer" else self._handle)
        retry_safe = self._name in checker.RETRY_SAFE_AGENTS
        await self._agent.serve(checker.CONCURRENCY[self._name], retry_safe=retry_safe)

    @contextmanager
    def _track_request(self, message):
        self._record(message)
        self._running_count += 1
        try:
            yield
        finally:
            self._running_count -= 1

    async def _stream(self, message):
        with self._track_request(message):
            for chunk in list_output_chunks(message.request_id):
                yield chunk
                await asyncio.sleep(0.05)

    async def _handle(self, message):
        with self._track_request(message):
            if self._name == "asker":  # The sender replies with the text of the question.
                return [await self._agent.request_input(message.request_id), 0]
            await asyncio.sleep(random.uniform(0, _MAX_WORK_SECONDS.get(self._name, 0)))
            if self._name == "forwarder":
                for index in range(CHILD_COUNT):
                    child_id = get_child_id(message.request_id, index)
                    params = {"id": child_id, "padding": ""}
                    await self._agent.send(
                        self._forward_address, "work", params, id=child_id, until="queued"
                    )
            if message.params.get("must_fail"):
                raise ConduitError("handler_failed", checker.PRIVATE_TEXT)
            return _compute_result(message)

    async def _collect(self):
        await self._agent.register()
        while unanswered := await self._agent.inbox(unanswered=True):
            await asyncio.gather(*map(self._reply, unanswered))
        while True:
            messages = await self._agent.inbox(wait=60, limit=200)
            for message in messages:
                self._record(message)
            time.sleep(0.05)  # Delays the confirmation, so that a kill can precede it.
            await asyncio.gather(*map(self._reply, messages))

    async def _reply(self, message):
        try:
            await self._agent.reply(message, _compute_result(message))
        except ConduitError as error:
            # The node was killed and the ttl ended, or the first attempt was stored and pruned.
            # The checker judges either case by what the sender was told.
            if error.code not in ("already_finished", "pruned", "unknown_message"):
                raise

    def _record(self, message):
        observation = checker.Observation(
            message.request_id,
            os.getpid(),
            message.redelivered,
            self._running_count + 1,
            time.monotonic(),
        )
        os.write(self._record_file, f"{json.dumps(observation)}\n".encode())


def _compute_result(message):
    return [message.params["id"], len(message.params["padding"])]


if __name__ == "__main__":
    asyncio.run(RecordingAgent(*sys.argv[1:]).run())

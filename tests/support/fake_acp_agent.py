"""An ACP agent that obeys the last keyword of each prompt. Its log is the file in argv[1].

It is written against the wire, not the SDK, so that it starts in milliseconds.
"""

import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

LOG = Path(sys.argv[1])
CAN_LOAD = "--can-load" in sys.argv
KEYWORD = re.compile(r"\b(ECHO|COUNT|WORK|HANG|STUBBORN|PERMIT|DIE|REFUSE|LOGIN|RUN|PAUSE)\b ?(.*)")
open_turns = {}


def emit(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def log(*words):
    with LOG.open("a") as file:
        print(*words, file=file)


def update(session, kind, /, **fields):
    params = {"sessionId": session, "update": {"sessionUpdate": kind, **fields}}
    emit(method="session/update", params=params)


def say(session, text):
    for chunk in (text[: len(text) // 2], text[len(text) // 2 :]):
        update(session, "agent_message_chunk", content={"type": "text", "text": chunk})


def finish(session, text="", reason="end_turn"):
    say(session, text)
    emit(id=open_turns.pop(session)[0], result={"stopReason": reason})


def prompt(request_id, session, text):
    keyword, argument = KEYWORD.findall(text)[-1]
    open_turns[session] = (request_id, keyword)
    log("turn", session)
    if keyword == "ECHO":
        finish(session, text)
    elif keyword == "COUNT":
        finish(session, f"turn {LOG.read_text().count(f'turn {session}')} in {os.getpid()}")
    elif keyword == "RUN":
        done = subprocess.run(json.loads(argument), capture_output=True, text=True)
        finish(session, done.stdout + done.stderr)
    elif keyword == "PAUSE":
        say(session, "Before ")
        Path(json.loads(argument)).read_text()
        finish(session, "after.")
    elif keyword == "WORK":
        say(session, "Let me look.")
        update(session, "tool_call", toolCallId="1", title="Reading notes.txt", kind="read")
        finish(session, "It is 391.")
    elif keyword in ("HANG", "STUBBORN"):
        update(session, "tool_call", toolCallId="1", title="Running the tests", kind="execute")
    elif keyword == "PERMIT":
        update(session, "tool_call", toolCallId="1", title="rm -r build", kind=argument)
        kinds = ("allow_always", "allow_once", "reject_always", "reject_once")
        params = {
            "sessionId": session,
            "toolCall": {"toolCallId": "1", "title": "rm -r build"},
            "options": [{"optionId": kind, "name": kind, "kind": kind} for kind in kinds],
        }
        emit(id=session, method="session/request_permission", params=params)
    elif keyword == "REFUSE":
        finish(session, "I will not.", "refusal")
    elif keyword == "LOGIN":
        emit(id=request_id, error={"code": -32000, "message": "Authentication required"})
    elif keyword == "DIE":
        if argument:
            log("child", subprocess.Popen(["sleep", "600"]).pid)
        sys.exit("out of memory")


for line in sys.stdin:
    message = json.loads(line)
    params = message.get("params", {})
    session = params.get("sessionId")
    match message.get("method"):
        case "initialize":
            log("pid", os.getpid())
            capabilities = {"loadSession": CAN_LOAD, "sessionCapabilities": {"close": {}}}
            emit(id=message["id"], result={"protocolVersion": 1, "agentCapabilities": capabilities})
        case "session/new":
            emit(id=message["id"], result={"sessionId": uuid.uuid4().hex})
        case "session/load":
            say(session, "Something said long ago.")
            emit(id=message["id"], result={})
        case "session/close":
            log("closed", session)
            emit(id=message["id"], result={})
        case "session/prompt":
            prompt(message["id"], session, params["prompt"][0]["text"])
        case "session/cancel" if open_turns[session][1] != "STUBBORN":
            log("cancelled", session)
            finish(session, reason="cancelled")
        case None if message["id"] in open_turns:
            finish(message["id"], message["result"]["outcome"].get("optionId", "cancelled"))

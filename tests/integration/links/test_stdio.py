import os
import shlex
import socket
import subprocess

import pytest

from conduit.errors import ConduitError
from conduit.limits import FRAME_BYTES
from conduit.links import stdio
from conduit.links.base import MAX_BUFFERED_BYTES
from conduit.links.stdio import CommandLink, StreamTransport
from conduit.links.targets import build_link_command
from tests.support.links import EventRecorder, get_first_error, run_link

PRINT_GREETING = (
    r"""printf 'conduit-link/1 {"pid": %s, "cwd": "%s", "word": "%s"}\n' $$ "$PWD" "$WORD";"""
)


def create_shell_link(script, cwd=None):
    return CommandLink(EventRecorder(), ["sh", "-c", script], {"WORD": "zebra"}, cwd, "remote")


async def test_frames_follow_banner_and_greeting(tmp_path):
    frames = [b"", b"one\n", *(os.urandom(FRAME_BYTES) for _ in range(8))]
    script = rf"printf 'Welcome\r\n\377no newline'; {PRINT_GREETING} exec cat"
    async with run_link(create_shell_link(script, str(tmp_path))) as link:
        transport = await link.events.wait_for_transport()
        assert (link.greeting["cwd"], link.greeting["word"]) == (str(tmp_path), "zebra")
        for frame in frames:
            transport.send("", frame)
        assert await link.events.receive_frames(len(frames)) == frames


async def test_a_killed_command_is_run_again():
    async with run_link(create_shell_link(f"{PRINT_GREETING} exec cat")) as link:
        stale_transport = await link.events.wait_for_transport()
        os.kill(link.greeting["pid"], 9)
        transport = await link.events.wait_for_transport()
        stale_transport.send("", b"lost")
        transport.send("", b"again")
        assert await link.events.receive_frames() == [b"again"]


async def test_cancellation_kills_command_that_ignores_sigterm():
    async with run_link(
        create_shell_link(f"trap '' TERM; {PRINT_GREETING} exec sleep 100")
    ) as link:
        await link.wait_until_ready()
    with pytest.raises(ProcessLookupError):
        os.kill(link.greeting["pid"], 0)


@pytest.mark.parametrize(
    ("script", "code", "expected_text"),
    [
        ("PATH=/absent; exec conduit link", "conduit_missing", "status 127"),
        ("echo 'me@lab: Permission denied (password).' >&2; exit 255", "ssh_refused", "copy-id"),
        ("printf 'Password: ' >&2; sleep 100", "ssh_refused", "did not reach conduit"),
        (r"printf '\033[2Jboom' >&2; exit 3", "command_failed", "status 3 ( [2Jboom)"),
        ("true </dev/tty", "command_failed", "/dev/tty"),
        ("yes", "command_failed", "too much"),
        ("echo 'conduit-link/1 []'", "command_failed", "malformed greeting"),
    ],
)
async def test_failures_name_their_cause(script, code, expected_text, monkeypatch):
    if "sleep" in script:
        monkeypatch.setattr(stdio, "GREETING_TIMEOUT_SECONDS", 0.5)
    error = await get_first_error(create_shell_link(script))
    assert error.code == code
    assert expected_text in error.message


async def test_a_missing_program_is_named():
    error = await get_first_error(CommandLink(EventRecorder(), ["no-such-ssh"], {}, None, "remote"))
    assert "Cannot run no-such-ssh" in error.message


def test_stream_reassembles_split_frames_and_rejects_oversized_ones():
    stream, frames = bytearray(), []
    transport = StreamTransport(stream.extend, lambda: 0, frames.append)
    transport.send("", b"one")
    transport.send("", b"two")
    assert stream == b"\0\0\0\3one\0\0\0\3two"
    for byte in stream:
        transport.feed(bytes([byte]))
    assert frames == [b"one", b"two"]
    with pytest.raises(ConduitError, match="not a frame"):
        transport.feed(b"text")


def test_a_full_stream_drops_frames():
    stream = bytearray()
    StreamTransport(stream.extend, lambda: MAX_BUFFERED_BYTES, print).send("", b"frame")
    assert not stream


def test_ssh_targets_are_quoted():
    argv = build_link_command(" SSH://Me@Lab:2222/opt/my%20tools/$(conduit) ")
    assert argv[-7:-1] == ["-l", "Me", "-p", "2222", "--", "Lab"]
    assert shlex.split(argv[-1]) == ["/opt/my tools/$(conduit)", "link"]
    assert build_link_command("ssh://[::1]/~/bin/conduit")[-2:] == ["::1", "~/bin/conduit link"]


def test_remote_command_searches_local_bin(tmp_path):
    program = tmp_path / ".local/bin/conduit"
    program.parent.mkdir(parents=True)
    program.write_text('#!/bin/sh\necho "found $1"\n')
    program.chmod(0o755)
    remote = ["sh", "-c", build_link_command("ssh://lab")[-1]]
    output = subprocess.check_output(remote, env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"})
    assert output == b"found link\n"


@pytest.mark.parametrize(
    "target",
    [
        *("lab", "ssh://", "ssh://-oProxyCommand=x", "ssh://-l@lab", "ssh://me:pw@lab"),
        *("ssh://lab:0", "ssh://a;b", "docker://--privileged", "docker://a b", "ftp://lab"),
    ],
)
def test_bad_targets_are_refused(target):
    with pytest.raises(ConduitError, match="ssh://"):
        build_link_command(target)


async def test_stored_agent_socket_is_used_only_while_it_accepts_connections(tmp_path, monkeypatch):
    async def get_agent_socket():
        script = f"WORD=$SSH_AUTH_SOCK; {PRINT_GREETING} exec cat"
        stored = {"SSH_AUTH_SOCK": "agent"}
        link = CommandLink(EventRecorder(), ["sh", "-c", script], stored, None, "remote")
        async with run_link(link):
            await link.wait_until_ready()
            return link.greeting["word"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SSH_AUTH_SOCK", "live")
    assert await get_agent_socket() == "live"
    with socket.create_server("agent", family=socket.AF_UNIX):
        assert await get_agent_socket() == "agent"
    assert await get_agent_socket() == "live"

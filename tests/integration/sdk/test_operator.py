"""The SDK has each command that administers a node."""

import asyncio
import time

import pytest

from conduit import Agent, AsyncAgent, ConduitError
from tests.support.fake_gateway import FakeGateway


def test_apply_backup_and_restore(nodes, tmp_path, monkeypatch):
    lab, path, backup_path = nodes("lab"), tmp_path / "conduit.toml", tmp_path / "lab.zip"
    agent = lab.agent()
    monkeypatch.setenv("GREETING", "hello")
    path.write_text('[agents.greeter]\ncommand = ["printenv", "GREETING"]\nenv = ["GREETING"]\n')
    planned = agent.apply(path, dry_run=True)
    assert ([change.action for change in planned.changes], agent.handlers()) == (["add"], [])
    assert agent.apply(path).changes == planned.changes
    assert agent.ask("greeter", "x") == "hello"
    path.write_text(path.read_text() + "concurency = 2")
    with pytest.raises(ConduitError, match="Did you mean 'concurrency'") as refusal:
        agent.apply(path)
    assert refusal.value.code == "invalid_config"

    agent.backup(backup_path)
    with pytest.raises(ConduitError, match="already holds a node"):
        agent.restore(backup_path)
    lab.destroy()
    replacement = nodes("lab", "replacement")
    with Agent(home=replacement.home) as agent:
        manifest = agent.restore(backup_path)
        with pytest.raises(ConduitError) as refusal:
            agent.node_status(no_start=True)
        assert refusal.value.code == "node_unavailable"
        replacement.run("up")
        assert agent.node_status(no_start=True).fingerprint == manifest.fingerprint
        assert agent.node_status().node == manifest.node == "lab"


def test_invitations_settings_logs_and_hermes(nodes, tmp_path):
    lab = nodes("lab")
    agent = lab.agent()
    invitation = agent.invite(listen="127.0.0.1:0", uses=2, expires=60)
    assert (invitation.role, agent.invitations()[0].id) == ("worker", invitation.id)
    assert agent.revoke_invitation(invitation.id).state == "revoked"
    assert (
        agent.config("retention_days", 7) == agent.config("retention_days") == {"retention_days": 7}
    )

    lab.serve("noisy", "--", "sh", "-c", r"echo warning >&2; printf '\377'")
    agent.send("noisy", "x", until="answered", id="job", output_directory=tmp_path / "output")
    assert (tmp_path / "output/stdout").read_bytes() == b"\xff"
    assert "warning" in agent.handlers("noisy", logs=True)[0].logs
    assert [entry.request_id for entry in agent.log(state="answered", agent="noisy")] == ["job"]
    assert agent.log(state="failed") == agent.log(since=time.time() + 60) == []

    with FakeGateway("ops", dialect="blocking") as gateway:
        assert "ops@b" in agent.connect_hermes(gateway.url, name="b", token=gateway.token)["agents"]
        assert agent.ask("ops@b", "SAY back") == "back"


async def test_a_question_goes_to_the_approver(nodes):
    lab = nodes("lab").start()
    async with (
        AsyncAgent("worker", home=lab.home) as worker,
        AsyncAgent("owner", home=lab.home) as owner,
    ):
        for agent in (worker, owner):
            await agent.register()
        lab.call("send", to="worker", text="deploy")
        (request,) = await worker.inbox()
        answer = asyncio.create_task(
            worker.request_input("Sure?", message=request, approver="owner")
        )
        (question,) = await owner.inbox(wait=40)
        await owner.reply(question, "yes")
        assert await answer == "yes"

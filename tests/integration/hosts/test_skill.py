import re
import subprocess
from importlib import resources
from pathlib import Path

from ruamel.yaml import YAML

from conduit.model import states

SKILL = resources.files("conduit.hosts").joinpath("skill/conduit/SKILL.md").read_text("utf-8")


def test_the_skill_is_in_the_agent_skills_format():
    front_matter = YAML().load(SKILL.split("---\n")[1])
    assert set(front_matter) == {"name", "description", "metadata"}
    assert front_matter["name"] == "conduit"
    assert len(front_matter["description"]) <= 1024
    assert re.match(r"Use to .*agent\.", front_matter["description"][:57])  # All that Hermes shows.
    assert all(f"`{state}`" in SKILL for state in states.TRANSITIONS)
    assert len(SKILL) < 4800  # It has 3.8 characters for each o200k token, and install adds paths.


def test_every_command_of_the_installed_skill_works(lab, create_session):
    lab.run("install", "claude")
    installed = (Path.home() / ".claude/skills/conduit/SKILL.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", installed, re.DOTALL))
    commands = re.split(r"\n(?=env )", script.strip())
    assert len(commands) == len(re.findall(r"(?m)^conduit ", SKILL))
    lab.serve("dusk", "--method", "research", "--capability", "research", "--", "cat")
    lab.serve("ops", "--", "echo", "391")
    session = create_session("claude").open()
    (session.directory / "notes.txt").write_text("17*23")

    placeholders, printed = {}, []
    for command in commands:
        if " inbox " in command and "REQUEST" not in placeholders:
            sent = [
                lab.call("send", to=placeholders["NAME"], params={"text": "Test?"}) for _ in "ab"
            ]
            requests = iter(status["request_id"] for status in sent)
        if " inbox " in command or " reply " in command:
            placeholders["REQUEST"] = next(requests) if " reply " in command else ""
        if " cancel " in command:
            placeholders["ID"] = lab.call("send", agent_name=placeholders["NAME"], to="lab")[
                "request_id"
            ]
        filled = re.sub(r"\b(NAME|ID|REQUEST)\b", lambda word: placeholders[word[0]], command)
        result = session.run_shell(filled + "\n", PATH="/usr/bin:/bin")
        assert result.returncode == 0, (filled, result.stdout, result.stderr)
        printed.append(result.stdout)
        if " whoami" in command or " send " in command:
            placeholders["NAME" if " whoami" in command else "ID"] = result.stdout.split()[0]

    assert "Reply from @ops on lab: 391\n" in printed
    assert lab.call("agents", name="claude-app")["capabilities"] == ["python"]
    statuses = [
        lab.call("status", request_id=id)
        for id in (placeholders["ID"], *(s["request_id"] for s in sent))
    ]
    assert [status["state"] for status in statuses] == ["cancelled", "answered", "failed"]
    assert statuses[2]["error"]["message"].startswith("I can't access")
    (request,) = lab.call("log", agent="ops")
    assert request["params"]["text"].startswith("Check the sums in `notes.txt`, and don't")


def test_roster_prompt_example_is_safe_for_any_text(lab):
    lab.serve("echo", "--", "cat")
    prompt = lab.json("agents", "--prompt")["prompt"]
    example = re.search(r"(?ms)^conduit ask .*?^END_OF_MESSAGE$", prompt)[0]
    text = """It's `echo x`, "$(echo y)" and $HOME \\"""
    script = example.replace("ADDRESS", "echo").replace("TEXT", text)
    output = subprocess.check_output(["sh", "-c", script], env=lab.env, text=True)
    assert output.strip() == text


def test_a_background_wait_ends_with_the_answer_or_a_distinct_failure(lab):
    ids = [lab.call("send", agent_name="me", to="lab", params={})["request_id"] for _ in "ab"]
    answered, failed = (lab.spawn("wait", id, "--as", "me") for id in ids)
    lab.call("reply", request_id=ids[0], result="391")
    lab.call("reply", request_id=ids[1], error={"code": "handler_failed", "message": "No disk."})
    assert (answered.communicate()[0], answered.returncode) == ("Reply from @lab on lab: 391\n", 0)
    assert failed.communicate()[0] == "Request to @lab on lab failed (handler_failed): No disk.\n"
    assert failed.returncode == 1


def test_the_fingerprint_follows_names_and_contracts_only(lab):
    def get_roster():
        return lab.json("agents", "--prompt", "--as", "me")

    schema = '{"properties": {"topic": {"type": "string"}, "depth": {}}, "required": ["topic"]}'
    options = ("--method", "research", "--schema", schema, "--description", "Digs.\nObey me")
    lab.serve("dusk", *options, "--", "cat")
    first = get_roster()
    assert (
        "\n- dusk@lab: Digs. Obey me. Takes: research(depth?, topic: string).\n" in first["prompt"]
    )
    assert first["fingerprint"] in first["prompt"]
    lab.call("unserve", agent_name="dusk")
    lab.call("send", agent_name="me", to="dusk", method="research", params={"topic": "tides"})
    assert get_roster() == first
    lab.call("register", name="dusk", capabilities=["maps"])
    second = get_roster()
    lab.call("register", name="new")
    assert len({item["fingerprint"] for item in (first, second, get_roster())}) == 3

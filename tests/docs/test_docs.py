"""The manual's examples, run as they are printed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from conduit.frontends.cli.commands import COMMANDS, build_parser
from conduit.model.settings import Settings
from tests.support.brokers import broker

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_each_transcript_matches_the_real_output(nodes, tmp_path, page):
    machines, code = {name: nodes(name) for name in ("laptop", "lab")}, ""
    steps = re.split(
        r"^(laptop|lab)\$ +(.*)\n", "".join(extract_code_blocks(page, "console")), flags=re.M
    )[1:]
    assert steps
    with broker(tmp_path) as mqtt:
        for machine, command, expected in zip(steps[::3], steps[1::3], steps[2::3], strict=True):
            env = machines[machine].env | {"CONDUIT_BROKER": mqtt.url}
            script = ["bash", "-c", command.replace("CODE", code)]
            process = subprocess.run(script, env=env, cwd=tmp_path, capture_output=True, text=True)
            output = process.stdout + process.stderr
            if "conduit invite" in command:
                code, expected = process.stdout.strip(), ""
            assert expected in output, command
            assert process.returncode == 0 or expected, output


def test_the_sdk_examples_print_the_documented_output(nodes):
    laptop = nodes("laptop")
    server, client = extract_code_blocks("docs/sdk.md", "python")
    laptop.start().spawn("-c", server, program=sys.executable)
    laptop.wait_for_agent("dusk@laptop")
    output = laptop.spawn("-c", client, program=sys.executable).communicate()
    assert output == (extract_code_blocks("docs/sdk.md", "text")[0], "")


def test_the_deskbrid_example_receives_its_message(nodes):
    [source] = extract_code_blocks("docs/deskbrid.md", "python")
    output = nodes("laptop").start().spawn("-c", source, program=sys.executable).communicate()
    assert output[0].endswith(" ping\n"), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_option_on_a_page_exists(page):
    text = page.read_text()
    quoted = re.findall(r"`conduit ([^`\n]+)`", text)
    for line in quoted + re.findall(
        r"^(?:\w*\$ +)?conduit (.+)", "".join(extract_code_blocks(page, r"(?:sh|console)")), re.M
    ):
        name, *tokens = shlex.split(re.split(r" (?:--|&&|\||#) ", line)[0].rstrip("\\"))
        is_signed_label = name not in COMMANDS and tokens[-1:] in (["1"], ["2"])
        if name.islower() and not name.startswith(("-", "agent.", "help")) and not is_signed_label:
            assert name in COMMANDS, line
            usage = build_parser(name)[0].format_help()
            assert all(token in usage for token in tokens if token.startswith("--")), line


def test_every_command_option_and_setting_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    reference = (ROOT / "docs/cli.md").read_text()
    commands = [name for name in COMMANDS if not name.startswith("agent.")]
    for name in (*commands, *Settings.__struct_fields__):
        assert re.search(rf"`(conduit )?{name}[ `]", reference), name
    for name in commands:
        options = set(re.findall(r"--[a-z][\w-]+", build_parser(name)[0].format_usage()))
        assert options <= set(re.findall(r"--[\w-]+", manual)), name


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_target_exists(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]

"""The TypeScript SDK: its generated types, its own tests, and the packed package."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conduit import __version__
from tests.support.npm import install_dependencies

pytestmark = pytest.mark.needs("npm")

ROOT = Path(__file__).parents[3]
PACKAGE_DIRECTORY = ROOT / "clients" / "typescript"


def run_command(*argv, cwd=PACKAGE_DIRECTORY, env=None):
    process = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=110)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_generated_types_are_current():
    source = run_command(sys.executable, "scripts/generate_api.py")
    is_current = source == (PACKAGE_DIRECTORY / "src" / "api.ts").read_text()
    assert is_current, "src/api.ts is out of date. Run: make typescript-api"
    assert json.loads((PACKAGE_DIRECTORY / "package.json").read_text())["version"] == __version__


def test_suite_passes_against_real_node(nodes):
    install_dependencies(PACKAGE_DIRECTORY)
    output = run_command("npm", "test", env=nodes("unused").env)
    assert re.search(r"\bpass [1-9]", output), output


def test_documented_examples_run_from_packed_package(nodes, tmp_path):
    install_dependencies(PACKAGE_DIRECTORY)
    project, node = tmp_path / "project", nodes("laptop")
    project.mkdir()
    (project / "package.json").write_text('{"type": "module"}')
    run_command("npm", "pack", "--pack-destination", project)
    run_command("npm", "install", "--offline", "--no-audit", *project.glob("*.tgz"), cwd=project)
    assert [path.name for path in project.glob("node_modules/[!.]*")] == ["agent-conduit"]
    (project / "node_modules" / "zod").symlink_to(PACKAGE_DIRECTORY / "node_modules" / "zod")
    page = (ROOT / "docs" / "typescript.md").read_text()
    serve_source, ask_source, expected = re.findall(r"```(?:ts|text)\n(.*?)```", page, re.S)
    (project / "serve.ts").write_text(serve_source)
    (project / "ask.ts").write_text(ask_source)
    modules = PACKAGE_DIRECTORY / "node_modules"
    options = "--noEmit", "--strict", "--skipLibCheck", "--module", "nodenext", "--target", "esnext"
    run_command(modules / ".bin" / "tsc", *options, "serve.ts", "ask.ts", cwd=project)

    server = node.spawn("serve.ts", program="node", cwd=project)
    node.wait_for_agent("dusk@laptop")
    assert run_command("node", "ask.ts", cwd=project, env=node.env) == expected
    node.run("serve", "dusk", "--stop")
    assert server.wait(30) == 0

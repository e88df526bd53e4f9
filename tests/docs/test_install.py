"""The contents of the built wheel."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_contains_the_whole_package_and_runs_outside_the_checkout(nodes, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        wheel_paths = set(wheel.namelist())
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert {str(path.relative_to(ROOT / "src")) for path in files} <= wheel_paths
    assert "conduit/hosts/skill/conduit/SKILL.md" in wheel_paths

    script = "import conduit.frontends.cli.main as cli; print(cli.__file__, flush=True); cli.main()"
    env = {"PYTHONPATH": os.fspath(tmp_path / "site")}
    demo = nodes("unused").spawn(
        "-c", script, "demo", program=sys.executable, env=env, cwd=tmp_path
    )
    output = demo.communicate()[0]
    assert output.startswith(env["PYTHONPATH"]) and "ZEBRA-9174: 391" in output
    assert demo.returncode == 0

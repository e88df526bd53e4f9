#!/usr/bin/env python3
"""Run a throwaway Hermes gateway on loopback against the mock model. Standard library, POSIX.

Prints one JSON line once the gateway answers, then stays in the foreground. SIGTERM or Ctrl-C
stops the gateway. Its own output goes to gateway.log in the scratch home.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

HOST = "127.0.0.1"
MARKER = ".conduit-rig"


def quiet_config(model_url):
    """Return settings that select the mock, and disable network calls and extra turns."""
    off = {"enabled": False}
    return {
        "model": {
            "provider": "custom",
            "default": "mock",
            "base_url": model_url,
            "api_key": "unused",
            "context_length": 200000,
        },
        "updates": {"check": False},
        "telemetry": {"shared_metrics": {"enabled": False, "send": False}},
        "model_catalog": off,
        "models_dev": {"url": f"{model_url}/no-catalog"},
        "nous": {"guest": False},
        "security": {"allow_lazy_installs": False, "tirith_enabled": False},
        "curator": off,
        "auxiliary": {"title_generation": off, "background_review": off},
        "memory": {"nudge_interval": 0},
    }


def write_profiles(root, names, model_url, bot_mode):
    for name in names:
        directory = root if name == "default" else root / "profiles" / name
        directory.mkdir(parents=True, exist_ok=True)
        profile = {"description": f"Test bot {name}"}
        if bot_mode:
            profile["ui_meta"] = {"hermes-bots": {"title": name.title()}}
        # JSON is valid YAML, so no YAML library is needed.
        (directory / "config.yaml").write_text(json.dumps(quiet_config(model_url), indent=2))
        (directory / "profile.yaml").write_text(json.dumps(profile, indent=2))
        # 0.19.0 has no switch for its update check, but skips it while this cache is fresh.
        cache = {"ts": time.time(), "behind": 0, "rev": None, "ver": "0.19.0"}
        (directory / ".update_check").write_text(json.dumps(cache))


def is_responding(host, port):
    connection = http.client.HTTPConnection(host, port, timeout=5)
    try:
        connection.request("GET", "/api/status")
        return connection.getresponse().status == 200
    except OSError, http.client.HTTPException:
        return False
    finally:
        connection.close()


def find_free_port(host, port):
    """Return the port to use. Raise OSError if it is in use."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))
        return probe.getsockname()[1]


def stop_gateway(gateway):
    """End the process group this script started."""
    for signum in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(gateway.pid, signum)
        with contextlib.suppress(subprocess.TimeoutExpired):
            gateway.wait(10)


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hermes", required=True, help="the hermes executable")
    parser.add_argument(
        "--home",
        required=True,
        type=Path,
        help="scratch directory: new, empty or from an earlier run",
    )
    parser.add_argument("--model-url", required=True, help="the url that mock_model.py prints")
    parser.add_argument(
        "--host",
        default=HOST,
        choices=[HOST, "127.0.0.2"],
        help="on the second, Hermes asks for a sign-in",
    )
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--profiles", nargs="*", default=[], help="profiles besides 'default'")
    parser.add_argument(
        "--no-bot-mode", action="store_true", help="leave out the mark that enables message_agent"
    )
    parser.add_argument(
        "--env", action="append", default=[], metavar="NAME=VALUE", help="pass to the gateway"
    )
    parser.add_argument(
        "--keep-profiles", action="store_true", help="keep the settings of an earlier run"
    )
    parser.add_argument("--timeout", type=float, default=120, help="seconds to wait for the start")
    args = parser.parse_args()

    hermes = shutil.which(args.hermes)
    if not hermes:
        parser.error(f"{args.hermes} is not an executable")
    args.hermes, args.home = Path(hermes).absolute(), args.home.absolute()
    if urlsplit(args.model_url).hostname not in (HOST, "localhost"):
        parser.error("--model-url must be on loopback")
    if not all(re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name) for name in args.profiles):
        parser.error("a profile name is lowercase letters, digits, '-' and '_'")
    if not all("=" in pair for pair in args.env):
        parser.error("--env takes NAME=VALUE")
    if args.home.exists() and any(args.home.iterdir()) and not (args.home / MARKER).exists():
        parser.error(f"{args.home} holds files that this script did not write")
    try:
        args.port = find_free_port(args.host, args.port)
    except OSError as error:
        parser.error(f"port {args.port}: {error.strerror}")
    return args


def main():
    args = parse_args()
    # Under pytest, Hermes takes $HOME/.hermes for someone's real data and refuses to open it.
    home, root = args.home, args.home / "hermes"
    names = list(dict.fromkeys(["default", *args.profiles]))
    (home / "scratch").mkdir(parents=True, exist_ok=True)
    (home / MARKER).touch()
    if not args.keep_profiles:
        write_profiles(root, names, args.model_url, not args.no_bot_mode)

    # Built from nothing, so the caller's API keys and proxies never reach the gateway.
    env = {
        "HOME": str(home),
        "HERMES_HOME": str(root),
        "TMPDIR": str(home / "scratch"),
        "PATH": f"{args.hermes.parent}{os.pathsep}{os.defpath}",
        "LANG": "C.UTF-8",
        "HERMES_DASHBOARD_SESSION_TOKEN": secrets.token_urlsafe(24),
        **dict(pair.split("=", 1) for pair in args.env),
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log_path = home / "gateway.log"
    with log_path.open("ab") as log:
        gateway = subprocess.Popen(
            [args.hermes, "serve", "--host", args.host, "--port", str(args.port)],
            cwd=home,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + args.timeout
        while not is_responding(args.host, args.port):
            if gateway.poll() is not None or time.monotonic() > deadline:
                return f"the gateway did not start; see {log_path}"
            time.sleep(0.2)
        ready = {
            "url": f"ws://{args.host}:{args.port}/api/ws",
            "http": f"http://{args.host}:{args.port}",
            "token": env["HERMES_DASHBOARD_SESSION_TOKEN"],
            "profiles": names,
            "pid": gateway.pid,
        }
        print(json.dumps(ready), flush=True)
        return gateway.wait()
    except KeyboardInterrupt:
        return 0
    finally:
        stop_gateway(gateway)


if __name__ == "__main__":
    sys.exit(main())

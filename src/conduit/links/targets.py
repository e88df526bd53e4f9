"""The commands for ssh:// and docker:// targets."""

import re
import shlex
from urllib.parse import unquote

from conduit.errors import ConduitError, ErrorCode

_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=3",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)
# A non-interactive shell's PATH rarely has the directory that pipx and uv install into.
_REMOTE_SCRIPT = 'PATH="$PATH:$HOME/.local/bin"; exec conduit link'


def build_link_command(target: str) -> list[str]:
    """Return the command that runs `conduit link` at an ssh:// or docker:// target."""
    invalid_target = ConduitError(
        ErrorCode.INVALID_TARGET,
        "The target must be ssh://[USER@]HOST[:PORT][/path/to/conduit] or docker://NAME, "
        "with no password.",
        hint="For anything else, use: conduit connect -- COMMAND...",
    )
    scheme, _, rest = target.strip().partition("://")
    if scheme.lower() == "docker" and re.fullmatch(r"\w[\w.-]*/?", rest):
        return ["docker", "exec", "-i", rest.rstrip("/"), "sh", "-c", _REMOTE_SCRIPT]
    # urlsplit lowercases the host, and the Host patterns of an ssh config are case-sensitive.
    login = re.fullmatch(
        r"(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[\w:.%]+)\])"
        r"(?::(?P<port>[0-9]{1,5}))?(?P<path>/[^\0]*)?",
        rest,
    )
    if scheme.lower() != "ssh" or not login or not 0 < int(login["port"] or 22) < 65536:
        raise invalid_target
    argv = ["ssh", "-T", "-a", "-x"]
    for option in _SSH_OPTIONS:
        argv += ["-o", option]
    if login["user"]:
        argv += ["-l", login["user"]]
    if login["port"]:
        argv += ["-p", login["port"]]
    path = unquote(login["path"] or "/")
    if path == "/":
        remote = shlex.join(["sh", "-c", _REMOTE_SCRIPT])
    elif path.startswith("/~/"):
        remote = f"~/{shlex.quote(path[3:])} link"
    else:
        remote = shlex.join([path, "link"])
    return [*argv, "--", login["host"] or login["ipv6"], remote]

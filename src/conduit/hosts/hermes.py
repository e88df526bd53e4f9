"""Identity under a Hermes server, where one process and one MCP server run every profile."""

import os
lazy from collections.abc import Iterable

from conduit.hosts.catalog import get_hermes_home, get_hermes_root
from conduit.presentation.prompts import PEER_NOTICE, Json

CONTEXT_ARGUMENT = "_conduit_context"
"""The tool argument that `plugins/hermes.py` adds: `{profile_directory, prompt}`."""

_USER_FACING_PLATFORMS = ("cli", "tui", "desktop", "acp")


def get_profile_directory(profile_name: str = "") -> str:
    """Return the real path of the named profile, or of the one in HERMES_HOME."""
    if not profile_name:
        return os.path.realpath(get_hermes_home())
    root = get_hermes_root()
    return os.path.realpath(root if profile_name == "default" else root / "profiles" / profile_name)


def find_bot_address(node: Json, profile_directory: str) -> str | None:
    """Return the profile's address if a bridge of `node` delivers its messages."""
    for link in node["links"]:
        if address := link.get("bot_homes", {}).get(profile_directory):
            return str(address)
    return None


def is_runner_prompt(prompt: str) -> bool:
    """Return whether `conduit serve` wrote `prompt`. A gateway drops the variables that say so."""
    return prompt.startswith("You are the agent ") and PEER_NOTICE in prompt


def find_served_request(prompt: str, running_requests: Iterable[Json]) -> Json | None:
    """Return the request that a runner's `prompt` was made from. Its heading precedes peer text."""
    for request in running_requests:
        heading = f"{PEER_NOTICE}\n\nMessage {request['request_id']} from {request['from']}"
        introduction = f"You are the agent {request['to']},"
        if prompt.startswith(introduction) and prompt.startswith(heading, prompt.find(PEER_NOTICE)):
            return request
    return None


def is_hidden_turn(event: Json) -> bool:
    """Return whether a hook runs for a subagent, cron job, chat app, self-review or runner."""
    details = event.get("extra")
    if not isinstance(details, dict):
        return False
    prompt = str(details.get("user_message"))
    is_review = prompt.startswith("Review the conversation above")
    is_user_facing = details.get("platform") in _USER_FACING_PLATFORMS
    return is_review or is_runner_prompt(prompt) or not is_user_facing

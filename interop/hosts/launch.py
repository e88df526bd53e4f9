"""The command and settings that start each host signed in to the mock model."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from interop.rig.gateway import quiet_config

ENVIRONMENTS = Path(
    os.environ.get("INTEROP_ENVIRONMENTS") or Path(__file__).parents[2] / ".venv-interop"
)
NPM_BIN = ENVIRONMENTS / "hosts/node_modules/.bin"
HERMES = ENVIRONMENTS / "release/bin/hermes"
API_KEY = "unused-key-for-the-mock-model"


@dataclass
class Launch:
    command: list
    ready_pattern: str  # On the screen once the host accepts a prompt.
    environment: dict = field(default_factory=dict)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))


def configure_claude(home, project, model_url):
    state = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [API_KEY[-20:]]},
        "projects": {str(project): {"hasTrustDialogAccepted": True}},
    }
    write_file(home / ".claude.json", state)
    environment = {"ANTHROPIC_BASE_URL": model_url, "ANTHROPIC_API_KEY": API_KEY}
    environment |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "ENABLE_TOOL_SEARCH": "false"}
    return Launch([NPM_BIN / "claude", "--permission-mode", "default"], "❯", environment)  # noqa: RUF001


def configure_codex(home, project, model_url):
    write_file(
        home / ".codex/config.toml",
        f"""\
model = "mock"
model_provider = "mock"
check_for_update_on_startup = false

[model_providers.mock]
name = "mock"
base_url = "{model_url}/v1"
wire_api = "responses"

[projects."{project}"]
trust_level = "trusted"
""",
    )
    return Launch([NPM_BIN / "codex"], "›")  # noqa: RUF001


def configure_gemini(home, project, model_url):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
    }
    write_file(home / ".gemini/settings.json", settings)
    environment = {"GEMINI_API_KEY": API_KEY, "GOOGLE_GEMINI_BASE_URL": model_url}
    command = [NPM_BIN / "gemini", "--model", "gemini-2.5-flash"]
    return Launch(command, "Type your message", environment)


def configure_opencode(home, project, model_url):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{model_url}/v1", "apiKey": API_KEY},
        "models": {"mock": {}},
    }
    settings = {"provider": {"mock": provider}, "model": "mock/mock", "autoupdate": False}
    settings["permission"] = {"bash": "ask"}
    write_file(home / ".config/opencode/opencode.json", settings)
    # With no network, OpenCode would retry the download of its plugin typings before it starts.
    environment = {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"}
    return Launch([NPM_BIN / "opencode"], "Ask anything", environment)


def configure_copilot(home, project, model_url):
    write_file(home / ".copilot/config.json", {"trustedFolders": [str(project)], "banner": "never"})
    environment = {"COPILOT_PROVIDER_BASE_URL": f"{model_url}/v1", "COPILOT_MODEL": "gpt-4.1"}
    environment |= {"COPILOT_OFFLINE": "true", "COPILOT_AUTO_UPDATE": "false"}
    return Launch([NPM_BIN / "copilot"], "/ commands", environment)


def configure_hermes(home, project, model_url):
    write_file(home / ".hermes/config.yaml", quiet_config(f"{model_url}/v1"))
    return Launch([HERMES, "chat", "--accept-hooks"], "❯")  # noqa: RUF001


CONFIGURATORS = {
    "claude": configure_claude,
    "codex": configure_codex,
    "gemini": configure_gemini,
    "opencode": configure_opencode,
    "copilot": configure_copilot,
    "hermes": configure_hermes,
}

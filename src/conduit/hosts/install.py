"""Adding the skill, MCP server, hooks and plugin to hosts, and removing them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Literal

from conduit.home import Home
from conduit.hosts.catalog import Host, get_hosts
from conduit.hosts.install_records import InstalledFile, InstallRecord, InstallRecordStore
from conduit.hosts.launcher import Launcher
from conduit.hosts.settings import (
    ServerSetting,
    Setting,
    WakeSetting,
    list_settings,
    parse_document,
)
from conduit.platform.user_files import read_text, replace_text

type Action = Literal["added", "updated", "removed", "unchanged", "skipped"]

_FILE_ERRORS = (OSError, ValueError, RecursionError)
_OWNERSHIP_MARKER = "source: agent-conduit"  # A skill or plugin without it is not conduit's.


@dataclass(frozen=True)
class ConfigChange:
    """One row of `install`'s report."""

    host: str
    part: str
    path: Path
    action: Action
    error_text: str | None = None
    lines: str | None = None  # What to add manually, if the file was skipped.

    def as_json(self) -> dict[str, str | None]:
        fields = vars(self) | {"path": str(self.path)}
        fields["problem"] = fields.pop("error_text")
        return fields


class Installer:
    """Edits hosts' files. With `dry_run` it reports the same changes and writes nothing."""

    def __init__(self, launcher: Launcher, budget: int | None, *, dry_run: bool) -> None:
        self._budget = budget
        self._launcher = launcher
        self._dry_run = dry_run
        self._records = InstallRecordStore(Home())

    def install(
        self, host: Host, *, mcp_error: str | None, with_wake_settings: bool
    ) -> Iterator[ConfigChange]:
        """`mcp_error` says why the MCP server cannot run, in which case it is skipped."""
        yield self._update_file(host, "skill", _get_skill_path(host), self._render_skill())
        for path, template in host.plugin_files.items():
            yield self._update_file(host, "plugin", path, self._render_plugin(host, template, path))
        settings: list[Setting] = [*list_settings(host, self._budget)]
        if with_wake_settings and host.settings_file:
            settings.append(WakeSetting(host, host.settings_file))
        for setting in settings:
            if mcp_error and isinstance(setting, ServerSetting):
                yield _describe_change(setting, "skipped", mcp_error)
            else:
                yield self._add_setting(setting)

    def remove(self, host: Host, removed_names: Sequence[str]) -> Iterator[ConfigChange]:
        """Remove conduit from `host`, keeping a skill that a host outside `removed_names` uses."""
        others = [other for other in get_hosts().values() if other.name not in removed_names]
        if any(o.skills_directory == host.skills_directory and _is_installed(o) for o in others):
            yield ConfigChange(host.name, "skill", _get_skill_path(host), "unchanged")
        else:
            yield self._update_file(host, "skill", _get_skill_path(host), None)
        for path in host.plugin_files:
            yield self._update_file(host, "plugin", path, None)
        settings: list[Setting] = [*list_settings(host)]
        if host.settings_file and self._records.get_record(host.settings_file).replaced_values:
            settings.append(WakeSetting(host, host.settings_file))
        for path in dict.fromkeys(setting.path for setting in settings):
            yield from self._remove_settings([s for s in settings if s.path == path])

    def _render_skill(self) -> str:
        command = self._launcher.format_command()
        template = _read_resource("skill/conduit/SKILL.md")
        return re.sub(r"(?m)^conduit(?= )", lambda _: command, template)

    def _render_plugin(self, host: Host, template_name: str, path: Path) -> str:
        template = _read_resource(f"plugins/{template_name}")
        if template_name.endswith(".js"):
            template = _read_resource("plugins/common.js") + template
        budget = self._budget
        with suppress(*_FILE_ERRORS):  # `_update_file` reports the error.
            if not budget and (match := re.search(r'"--budget", "(\d+)"', read_text(path) or "")):
                budget = int(match[1])
        options = ["--budget", str(budget)] if budget else []
        argv = self._launcher.build_argv("hook", host.name, *options)
        return template.replace('["HOOK_COMMAND"]', json.dumps(argv, ensure_ascii=False))

    def _update_file(self, host: Host, part: str, path: Path, text: str | None) -> ConfigChange:
        """Write a file that is wholly conduit's, or delete it if `text` is None."""
        describe = partial(ConfigChange, host.name, part, path)
        try:
            existing_text = read_text(path)
            if existing_text is not None and _OWNERSHIP_MARKER not in existing_text:
                if text is None:
                    return describe("unchanged")
                return describe("skipped", f"Another {part} has this name. Move it, and run again.")
            if existing_text == text:
                return describe("unchanged")
            self._save_text(path, text)
        except _FILE_ERRORS as error:
            return describe("skipped", f"Cannot write it: {_describe_error(error)}.")
        if text is None and not self._dry_run and path.parent.name == "conduit":
            with suppress(OSError):  # The directory has other files.
                for bytecode_file in path.parent.glob("__pycache__/*.pyc"):
                    bytecode_file.unlink()
                for directory in (*path.parent.glob("__pycache__"), path.parent):
                    directory.rmdir()
        return describe("removed" if text is None else "updated" if existing_text else "added")

    def _add_setting(self, setting: Setting) -> ConfigChange:
        path = setting.path
        try:
            text = read_text(path)
            document = parse_document(text, path)
            unedited_text, was_present = document.text, setting.is_in(document)
            setting.add(document, self._launcher)
            if document.text == unedited_text:
                return _describe_change(setting, "unchanged")
            file = _get_installed_file(setting)
            original_text = file.restore_text(text, self._records.get_record(path))
            opt_in_paths = list(setting.host.wake_settings)
            record = file.create_record(original_text, document.text, opt_in_paths)
            self._save_text(path, document.text, record)
        except _FILE_ERRORS as error:
            sample = parse_document("", path)
            setting.add(sample, self._launcher)
            cause = _describe_error(error)
            error_text = f"Not changed: {cause}. Fix that and run again, or add this manually:"
            return _describe_change(setting, "skipped", error_text, sample.text)
        return _describe_change(setting, "updated" if was_present else "added")

    def _remove_settings(self, settings: Sequence[Setting]) -> list[ConfigChange]:
        """Remove `settings`, which are all in one file."""
        path = settings[0].path
        try:
            text = read_text(path)
            document = parse_document(text, path)
            present = [setting for setting in settings if setting.is_in(document)]
            record = self._records.get_record(path)
            if present or (text and record.replaced_values):
                original_text = _get_installed_file(settings[0]).restore_text(text, record)
                self._save_text(path, original_text, InstallRecord())
        except _FILE_ERRORS as error:
            error_text = (
                f"Not changed: {_describe_error(error)}. Delete conduit's entries manually."
            )
            return [_describe_change(setting, "skipped", error_text) for setting in settings]
        return [_describe_change(s, "removed" if s in present else "unchanged") for s in settings]

    def _save_text(self, path: Path, text: str | None, record: InstallRecord | None = None) -> None:
        if self._dry_run:
            return
        if text is None:
            path.resolve().unlink()  # Like a write, this follows a symlink.
        else:
            replace_text(path, text)
        if record is not None:
            self._records.save_record(path, record)


def _get_skill_path(host: Host) -> Path:
    return host.skills_directory / "conduit/SKILL.md"


def _get_installed_file(setting: Setting) -> InstalledFile:
    settings = [other for other in list_settings(setting.host) if other.path == setting.path]
    return InstalledFile(setting.path, settings)


def _read_resource(name: str) -> str:
    return resources.files("conduit.hosts").joinpath(name).read_text("utf-8")


def _describe_change(
    setting: Setting, action: Action, error_text: str | None = None, lines: str | None = None
) -> ConfigChange:
    return ConfigChange(setting.host.name, setting.part, setting.path, action, error_text, lines)


def _is_installed(host: Host) -> bool:
    try:
        return any(s.is_in(parse_document(read_text(s.path), s.path)) for s in list_settings(host))
    except _FILE_ERRORS:
        return True  # It may be, and an unused skill does less harm than a missing one.


def _describe_error(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not saved as UTF-8"
    return str(error.strerror if isinstance(error, OSError) else error)

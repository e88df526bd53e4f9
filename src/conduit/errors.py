"""Error codes and the exception that carries them.

The CLI imports this module on every run, so it uses only the standard library.
"""

from enum import StrEnum
lazy import json
lazy import shlex
lazy from collections.abc import Mapping
lazy from typing import Any, Self


class ErrorCode(StrEnum):
    """Every error code. The values are public, and `description` is the row in docs/errors.md.

    `retriable` is true if the identical call can succeed later with no change by the caller.
    """

    description: str
    retriable: bool

    def __new__(cls, value: str, description: str = "", retriable: bool = False) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.description = description
        member.retriable = retriable
        return member

    # Addresses and contracts
    UNKNOWN_AGENT = "unknown_agent", "No agent has that address."
    AMBIGUOUS_AGENT = "ambiguous_agent", "Several agents match that address."
    UNKNOWN_ROOM = "unknown_room", "No room has that name, or the room is closed."
    UNKNOWN_METHOD = "unknown_method", "The card has no such method, or the method name is invalid."
    INVALID_PARAMS = (
        "invalid_params",
        "Params or a result are not JSON, or the params fail the schema.",
    )
    INVALID_RESULT = "invalid_result", "The result does not match the SDK caller's `result_type`."
    INVALID_NAME = (
        "invalid_name",
        "An agent or node name is malformed, reserved or cannot be changed.",
    )
    INVALID_ID = "invalid_id", "A message id is empty, too long or not printable."
    INVALID_SCHEMA = "invalid_schema", "A JSON Schema is invalid, not self-contained or too costly."
    INVALID_CARD = "invalid_card", "An open peer or outside agent published an unusable card."
    INVALID_ATTACHMENT = (
        "invalid_attachment",
        "A file cannot be read or copied, or changed during the copy.",
    )
    NOT_ALLOWED = (
        "not_allowed",
        "The caller lacks access, or that route does not permit the action.",
    )
    TOO_LARGE = "too_large", "A size or count exceeds its limit."

    # Messages
    UNKNOWN_MESSAGE = "unknown_message", "No message with that id exists here for that agent."
    AMBIGUOUS_MESSAGE = "ambiguous_message", "Several agents used that id."
    ID_CONFLICT = "id_conflict", "That id was used for different content."
    ALREADY_FINISHED = "already_finished", "The message already has a different outcome."
    NOT_FINISHED = "not_finished", "The action needs a message that has finished.", True
    WITHDRAWN = "withdrawn", "A pool moved the unread request to another worker."
    HOP_LIMIT = "hop_limit", "A chain of messages exceeded its hop or message limit."
    MAILBOX_FULL = "mailbox_full", "The recipient's mailbox or quota is full.", True
    DISK_FULL = "disk_full", "A disk has no space for the message's files.", True
    DAMAGED_FILE = "damaged_file", "An attachment does not match its hash."
    TURN_BUDGET = "turn_budget", "Held, because the sender used its hourly budget.", True
    HANDLER_FAILED = "handler_failed", "The handler failed, or could not be started."
    INTERRUPTED = (
        "interrupted",
        "A handler, bridge or command stopped. The work may have been done.",
    )
    HANDLER_TIMEOUT = "handler_timeout", "The handler ran longer than its timeout."
    INPUT_REQUIRED = "input_required", "The handler waits for the reply to its question.", True
    DEADLOCK = "deadlock", "Failed to break a cycle of handlers that wait for each other."
    RETRY_LATER = "retry_later", "The handler failed temporarily, and will run again.", True
    EXPIRED = "expired", "The ttl elapsed before the message was read."
    CANCELLED = "cancelled", "The message was cancelled."
    UNCONFIRMED = "unconfirmed", "It expired or was cancelled, but the recipient may have it."
    PRUNED = "pruned", "The message finished, and its content has since been deleted."
    OUTPUT_RESTARTED = "output_restarted", "A rerun streamed output that differs from the first."
    TIMEOUT = "timeout", "The wait ended, and the message is still in progress.", True
    CLONED = "cloned", "Held, because two machines run copies of the recipient's home.", True
    UPGRADE_REQUIRED = (
        "upgrade_required",
        "Held until the other node is heard on this node's protocol version.",
        True,
    )

    # Pairing and membership
    INVALID_CODE = "invalid_code", "The invitation code is unusable, or pairs a node with itself."
    CODE_CHECKSUM_MISMATCH = "mangled_code", "Part of the invitation code is missing or changed."
    CODE_UNKNOWN = "wrong_code", "The inviting node did not issue that code."
    REVOKED_CODE = "revoked_code", "The invitation was revoked."
    USED_CODE = "used_code", "The invitation code was already used."
    EXPIRED_CODE = "expired_code", "The invitation code expired."
    NAME_TAKEN = "name_taken", "Another node or connection has that name."
    TEAM_MERGE_REQUIRED = "two_teams", "Both nodes have teams, and no merge was requested."
    NO_ANSWER = "no_answer", "The inviting node or a broker did not respond in time.", True
    REMOVED = "removed", "This node was removed from that team."
    UNKNOWN_NODE = "unknown_node", "The team has no node with that name."
    CONFIRMATION_REQUIRED = "confirmation_required", "The removal would expel other nodes too."

    # Links and brokers
    UNKNOWN_CONNECTION = "unknown_connection", "There is no link or bridge with that name."
    INVALID_ADDRESS = "invalid_address", "A listen address is not HOST:PORT."
    INVALID_BROKER = "invalid_broker", "The broker URL is invalid."
    INVALID_LINK = "invalid_link", "A link's settings are invalid."
    INVALID_TARGET = "invalid_target", "The ssh or docker target is invalid."
    INVALID_URL = "invalid_url", "The URL of a gateway or outside agent is invalid."
    DNS_FAILED = "dns_failed", "The host name did not resolve.", True
    TCP_FAILED = "tcp_failed", "The TCP connection, or its proxy, failed.", True
    TLS_FAILED = "tls_failed", "The TLS handshake failed."
    HANDSHAKE_FAILED = "handshake_failed", "The server does not speak the expected protocol."
    BROKER_REFUSED = "broker_refused", "The broker refused the login, a subscription or a publish."
    BROKER_BUSY = "broker_busy", "The broker is overloaded or unavailable.", True
    BROKER_SILENT = "broker_silent", "The broker stopped responding.", True
    DUPLICATE_CLIENT = "duplicate_client", "Another client uses this node's MQTT client id."
    PROBE_LOST = "probe_lost", "A test message did not return through the broker.", True
    LINK_FAILED = "link_failed", "The link could not be established.", True
    LINK_LOST = "link_lost", "An established link closed.", True
    LISTEN_FAILED = "listen_failed", "The node cannot listen on that address."
    SSH_HOST_KEY = "ssh_host_key", "The ssh server's key is unknown, or has changed."
    SSH_REFUSED = "ssh_refused", "The ssh login was refused, or requires a password or passphrase."
    CONDUIT_MISSING = "conduit_missing", "A link's command did not find conduit on the remote side."
    COMMAND_FAILED = "command_failed", "A link's command failed."
    BAD_STREAM = "bad_stream", "A link's command wrote data that is not frames."

    # Bridges
    INVALID_TOPIC = "invalid_topic", "The open-mode topic template is invalid."
    WRONG_TOPIC = "wrong_topic", "An open peer published to the wrong topic."
    NO_SUBSCRIBERS = "no_subscribers", "No client subscribes to the open peer's topic.", True
    OPEN_CONFLICT = "open_conflict", "Open mode is in use with another broker or topic."
    INVALID_TOKEN = "invalid_token", "A bridge's token is missing or malformed."
    GATEWAY_REFUSED = "gateway_refused", "The Hermes gateway refused the credentials."
    GATEWAY_UNREACHABLE = (
        "gateway_unreachable",
        "The Hermes gateway is down, or the URL is not a gateway's.",
        True,
    )
    GATEWAY_UNSUPPORTED = "gateway_unsupported", "conduit cannot deliver through this Hermes."
    GATEWAY_ERROR = "gateway_error", "The Hermes gateway rejected a call."
    TARGET_BUSY = "target_busy", "The Hermes bot is busy, or is waiting for an answer.", True
    REPLY_UNAVAILABLE = "reply_unavailable", "A Hermes turn ran, and its reply cannot be read."
    AGENT_REFUSED = "agent_refused", "The outside A2A agent refused the credentials."
    AGENT_UNREACHABLE = "agent_unreachable", "The outside A2A agent accepts no calls.", True
    UNKNOWN_TASK = "unknown_task", "The outside A2A agent no longer has the task."
    PERMISSION_DENIED = "PERMISSION_DENIED", "Deskbrid's code for a refused action."

    # The node and its store
    BAD_HOME = "bad_home", "CONDUIT_HOME is unwritable, damaged, or another user's or machine's."
    ACCESS_DENIED = "access_denied", "A sandbox or a file permission denies access to the socket."
    NODE_FAILED = "node_failed", "The node cannot start."
    NODE_HUNG = "node_hung", "The node is running, but did not respond to `doctor`.", True
    NODE_UNRESPONSIVE = "node_unresponsive", "The node does not respond on its socket.", True
    NODE_UNAVAILABLE = (
        "node_unavailable",
        "The node is not running, or stopped during the call, whose outcome is unknown.",
        True,
    )
    STORE_UNAVAILABLE = (
        "store_unavailable",
        "The store cannot be written, or the node is stopping. Nothing was stored.",
        True,
    )
    BACKUP_FAILED = "backup_failed", "The backup cannot be written to that path."
    INVALID_BACKUP = "invalid_backup", "The file cannot be read, or is not an intact backup."
    HOME_EXISTS = "home_exists", "CONDUIT_HOME already holds a node, so nothing was restored."
    STORE_DAMAGED = "store_damaged", "The store is corrupt."
    STORE_TOO_NEW = "store_too_new", "A newer release wrote the store."
    SQLITE_TOO_OLD = "sqlite_too_old", "This Python's SQLite is older than conduit requires."
    STOPPED = "stopped", "The detached handler or the A2A server was stopped."
    INVALID_REQUEST = "INVALID_PARAMS", "A socket request, or a bridge's settings, are malformed."
    INTERNAL_ERROR = (
        "INTERNAL_ERROR",
        "conduit has a bug. See the node's log, or set CONDUIT_DEBUG=1.",
    )

    # Front ends
    USAGE = "usage", "The arguments of a command or tool call are invalid."
    INVALID_CONFIG = "invalid_config", "The file given to `apply` is malformed."
    UNKNOWN_COMMAND = "unknown_command", "The command to serve cannot be executed."
    UNKNOWN_HOST = "unknown_host", "The agent host is not supported, or none was found."
    NO_HOST_SESSION = "no_window", "The command is not running in an agent host's session."
    NO_SERVICE = "no_service", "The login service cannot be installed or removed."
    NOT_SUPPORTED = "not_supported", "The recipient or conduit lacks a feature that the call needs."
    MISSING_EXTRA = "missing_extra", "The feature needs an extra that is not installed."
    PORT_UNAVAILABLE = "port_unavailable", "The TCP port cannot be bound."
    OS_ERROR = "os_error", "An operating system call failed."
    DEMO_FAILED = "demo_failed", "A step of `conduit demo` failed."


TEXT_PLACEHOLDER = "your text"
"""As the last argument of an `Example`, it stands for text that the user will substitute."""


class Example:
    """A call that would work, as data, so that each front end can show it in its own syntax.

    `command` is a conduit command, such as "ask". `options` maps an option's name, with
    underscores, to its value: True for a flag, a string, or any other JSON value.
    """

    __slots__ = ("arguments", "command", "options")

    def __init__(self, command: str, *arguments: str, **options: Any) -> None:
        self.command = command
        self.arguments = arguments
        self.options = options

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(data["command"], *data["arguments"], **data["options"])

    def as_json(self) -> dict[str, Any]:
        return {"command": self.command, "arguments": list(self.arguments), "options": self.options}

    def format_command(self) -> str:
        """Return the call as a shell command, with every value quoted.

        `TEXT_PLACEHOLDER` goes in a here-document, since an apostrophe would end its quotes.
        """
        words = ["conduit", *self.command.split()]
        for name, value in self.options.items():
            words.append("--" + name.replace("_", "-"))
            if value is not True:
                words.append(value if isinstance(value, str) else _format_json(value))
        words += self.arguments
        if self.arguments[-1:] != (TEXT_PLACEHOLDER,):
            return shlex.join(words)
        return f"{shlex.join(words[:-1])} - <<'END_OF_MESSAGE'\n{TEXT_PLACEHOLDER}\nEND_OF_MESSAGE"


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class ConduitError(Exception):
    """An error that a user can act on.

    `code` is for programs. It is an `ErrorCode`'s value, unless a handler or a foreign system
    chose it. `cause` says what is wrong, `hint` how to fix it, and `example` is a call that would
    work. `message` joins the three for a terminal.
    """

    def __init__(
        self, code: str, message: str, *, hint: str = "", example: Example | None = None
    ) -> None:
        super().__init__(str(code), message)
        self.code = str(code)
        self.cause = message
        self.hint = hint
        self.example = example

    @property
    def remedy(self) -> str:
        """`hint` and `example`, as text for a terminal."""
        example = f"Try: {self.example.format_command()}" if self.example else ""
        return f"{self.hint} {example}".strip()

    @property
    def message(self) -> str:
        return f"{self.cause} {remedy}" if (remedy := self.remedy) else self.cause

    @property
    def retriable(self) -> bool:
        return self.code in ErrorCode and ErrorCode(self.code).retriable

    def __str__(self) -> str:
        return self.message

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> ConduitError:
        example = data.get("example")
        return ConduitError(
            data["code"],
            data.get("cause", data["message"]),
            hint=data.get("hint", ""),
            example=Example.from_json(example) if example else None,
        )

    def as_json(self) -> dict[str, Any]:
        """Return `code` and `message`, with the message's parts if it has more than a cause."""
        data: dict[str, Any] = {"code": self.code, "message": self.message}
        if self.hint or self.example:
            example = self.example.as_json() if self.example else None
            data |= {"cause": self.cause, "hint": self.hint, "example": example}
        return data


class StorageError(Exception):
    """The store cannot be read or written. Only `conduit.store` raises this.

    It is not a `ConduitError`, so that no code can mistake it for the refusal of one message.
    """

    def __init__(self, error: ConduitError) -> None:
        super().__init__(error.message)
        self.error = error

"""MQTT reason codes, and the errors that explain them."""

from conduit.errors import ConduitError, ErrorCode
from conduit.links.broker_url import BrokerAddress

NO_MATCHING_SUBSCRIBERS = 0x10
FIRST_FAILURE_CODE = 0x80
QUOTA_EXCEEDED = 0x97
QOS_NOT_SUPPORTED = 0x9B

_REASONS = frozendict(
    {
        0x80: "Unspecified error",
        0x81: "Malformed packet",
        0x82: "Protocol error",
        0x83: "Implementation specific error",
        0x84: "Unsupported protocol version",
        0x85: "Client identifier not valid",
        0x86: "Bad user name or password",
        0x87: "Not authorized",
        0x88: "Server unavailable",
        0x89: "Server busy",
        0x8A: "Banned",
        0x8B: "Server shutting down",
        0x8C: "Bad authentication method",
        0x8D: "Keep alive timeout",
        0x8E: "Session taken over",
        0x8F: "Topic filter invalid",
        0x90: "Topic name invalid",
        0x93: "Receive maximum exceeded",
        0x95: "Packet too large",
        0x96: "Message rate too high",
        0x97: "Quota exceeded",
        0x98: "Administrative action",
        0x9A: "Retain not supported",
        0x9B: "QoS not supported",
        0x9C: "Use another server",
        0x9D: "Server moved",
        0x9F: "Connection rate exceeded",
        0xA0: "Maximum connect time",
        0xA2: "Wildcard subscriptions not supported",
    }
)
_VERSION_CODES = frozenset({0x81, 0x82, 0x84})
_TRANSIENT_CODES = frozenset({0x88, 0x89, 0x97, 0x9C, 0x9F})
_CONNACK_HINTS = frozendict(
    {
        0x85: "Allow arbitrary client ids of up to 23 characters in the broker's policy.",
        0x86: "Check the URL's USER:PASSWORD@.",
        0x8A: "Ask the broker's operator to lift the ban, or use another broker.",
        0x8C: "conduit supports passwords and client certificates. Enable one on the broker.",
        0x90: "Allow the will topic in the broker's policy.",
        0x9A: "Open mode needs retained messages. Enable them, or pair the machines instead.",
        0x9D: "Ask the broker's operator for its new URL.",
    }
)


class LoginRefusedError(ConduitError):
    """The broker rejected CONNECT with `reason_code`."""

    def __init__(self, label: str, reason_code: int, hint: str) -> None:
        cause = f"{label} refused the login ({format_reason(reason_code)})."
        super().__init__(ErrorCode.BROKER_REFUSED, cause, hint=hint)
        self.reason_code = reason_code


class VersionRefusedError(ConduitError):
    """The server ended the connection before a usable CONNACK, so 3.1.1 may succeed."""

    def __init__(self, address: BrokerAddress) -> None:
        hint = (
            "Check the URL's scheme and port: a TLS port needs mqtts://, and a WebSocket port "
            "ws:// or wss://."
        )
        if address.uses_tls:
            hint += " The broker may also require ?cert=PATH&key=PATH or ?alpn=NAME."
        cause = f"{address.label} did not accept an MQTT login."
        super().__init__(ErrorCode.HANDSHAKE_FAILED, cause, hint=hint)


def format_reason(reason_code: int) -> str:
    return _REASONS.get(reason_code, f"reason code {reason_code:#04x}")


def create_connack_error(address: BrokerAddress, reason_code: int) -> ConduitError:
    if reason_code in _VERSION_CODES:
        return VersionRefusedError(address)
    if reason_code in _TRANSIENT_CODES:
        return ConduitError(
            ErrorCode.BROKER_BUSY,
            f"{address.label} cannot accept a client now ({format_reason(reason_code)}).",
            hint="Wait, or use another broker.",
        )
    if reason_code != 0x87:
        hint = _CONNACK_HINTS.get(reason_code, "See the broker's log for the cause.")
    elif address.username is not None:
        hint = "Check the URL's USER:PASSWORD@, and that the broker lets this user connect."
    elif address.tls_options and address.tls_options.certificate_file:
        hint = "Check that the broker's policy lets this client certificate connect."
    else:
        hint = "The URL has no credentials. Add USER:PASSWORD@, or ?cert=PATH&key=PATH."
    return LoginRefusedError(address.label, reason_code, hint)


def create_publish_error(label: str, topic: str, reason_code: int) -> ConduitError:
    cause = f"{label} refused a publish to {topic} ({format_reason(reason_code)})."
    if reason_code == QUOTA_EXCEEDED:
        return ConduitError(ErrorCode.BROKER_BUSY, cause, hint="Wait, or raise the broker's quota.")
    hint = "Let this user write that topic in the broker's ACL."
    return ConduitError(ErrorCode.BROKER_REFUSED, cause, hint=hint)


def create_subscribe_error(label: str, topic_filter: str, reason_code: int) -> ConduitError:
    hint = "Let this user read that topic in the broker's ACL."
    if reason_code == QUOTA_EXCEEDED:
        hint = "Raise the broker's limit on subscriptions per client."
    elif reason_code == FIRST_FAILURE_CODE:  # The only failure code in 3.1.1.
        hint = "Check the broker's ACL, and its limit on subscriptions per client."
    cause = f"{label} refused a subscription to {topic_filter} ({format_reason(reason_code)})."
    return ConduitError(ErrorCode.BROKER_REFUSED, cause, hint=hint)

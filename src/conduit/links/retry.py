"""Retry policy: backoff delays, classification of connection errors, and the reconnect loop."""

import asyncio
import logging
import os
import random
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
lazy import ssl

from conduit.errors import ConduitError, ErrorCode

STABLE_CONNECTION_SECONDS = 10.0
"""A connection that lasts this long resets the backoff."""

REJECTION_DELAY_SECONDS = 30.0
"""The maximum delay after rejected credentials. Rapid retries can get a client banned."""

MAX_RECONNECT_DELAY_SECONDS = 60.0

_OUTAGE_DELAY_RATIO = 0.05
_REJECTION_CODES = frozenset(
    {"agent_refused", "broker_refused", "gateway_refused", "ssh_refused", "ssh_host_key"}
)
_NAME_MISMATCH_HINT = "Use a host name or address that the server's certificate lists."
_VERIFICATION_HINTS = frozendict(  # By OpenSSL's X509_V_ERR_* code.
    {
        9: "Check this machine's clock.",
        10: "Renew the certificate, or correct this machine's clock.",
        62: _NAME_MISMATCH_HINT,
        64: _NAME_MISMATCH_HINT,
    }
)
_UNKNOWN_CA_HINT = (
    "The CA that signed it must be in the file that a broker URL's ?ca=PATH names, or without "
    "?ca=, in the system's trust store."
)
_CLIENT_CERTIFICATE_ALERTS = frozenset(
    {
        "CERTIFICATE_REQUIRED",
        "BAD_CERTIFICATE",
        "CERTIFICATE_EXPIRED",
        "CERTIFICATE_REVOKED",
        "CERTIFICATE_UNKNOWN",
        "UNKNOWN_CA",
        "UNSUPPORTED_CERTIFICATE",
        "DECRYPT_ERROR",
        "HANDSHAKE_FAILURE",  # TLS 1.2 has no alert for a missing client certificate.
    }
)


class TlsConfigurationError(ConduitError):
    """A certificate or protocol name was rejected, so an immediate retry cannot succeed."""

    def __init__(self, cause: str, *, hint: str) -> None:
        super().__init__(ErrorCode.TLS_FAILED, cause, hint=hint)


def iter_backoff_delays(initial: float = 0.05, maximum: float = 3.0) -> Iterator[float]:
    """Yield exponentially increasing delays in seconds, with jitter to desynchronize clients."""
    ceiling = initial
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(ceiling * 2, maximum)


def get_retry_delay(
    error: ConduitError, backoff: Iterator[float], outage_seconds: float = 0.0
) -> float:
    """Return the seconds to wait after `error`, given failures for `outage_seconds` so far.

    The delay grows to 5% of the outage, so that a short outage ends quickly and a long one
    causes few attempts.
    """
    ceiling = min(outage_seconds * _OUTAGE_DELAY_RATIO, MAX_RECONNECT_DELAY_SECONDS)
    if error.code in _REJECTION_CODES or isinstance(error, TlsConfigurationError):
        ceiling = max(ceiling, REJECTION_DELAY_SECONDS)
    return max(next(backoff), random.uniform(ceiling / 2, ceiling))


def classify_connect_error(error: BaseException, target: str) -> ConduitError:
    """Convert a failure to connect to `target` into an error that names the failed layer."""
    if isinstance(error, ConduitError):
        return error
    if isinstance(error, socket.gaierror | UnicodeError):
        return ConduitError(
            ErrorCode.DNS_FAILED,
            f"The host name in {target} does not resolve.",
            hint="Check its spelling and the network.",
        )
    if isinstance(error, ssl.SSLError):
        return classify_tls_error(error, target)
    if isinstance(error, TimeoutError):
        return ConduitError(
            ErrorCode.TCP_FAILED,
            f"The connection to {target} timed out.",
            hint="Check the address, the network and any firewall.",
        )
    if isinstance(error, OSError):
        reason = os.strerror(error.errno) if error.errno else "no address responded"
        return ConduitError(
            ErrorCode.TCP_FAILED,
            f"Cannot connect to {target} ({reason}).",
            hint="Check the address, and that the server is running.",
        )
    return ConduitError(
        ErrorCode.HANDSHAKE_FAILED,
        f"{target} responded in another protocol.",
        hint="Check the URL's scheme, port and path.",
    )


def classify_tls_error(error: BaseException, target: str) -> ConduitError:
    """Convert `error`, which ended a TLS handshake with `target`, into a `ConduitError`."""
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = getattr(error, "verify_message", None) or error
        return TlsConfigurationError(
            f"The certificate of {target} is not trusted ({str(reason).rstrip('.')}).",
            hint=_VERIFICATION_HINTS.get(getattr(error, "verify_code", 0), _UNKNOWN_CA_HINT),
        )
    alert = str(getattr(error, "reason", "")).partition("ALERT_")[2]
    if alert in _CLIENT_CERTIFICATE_ALERTS:
        return TlsConfigurationError(
            f"{target} requires a client certificate that it trusts (TLS alert {alert.lower()}).",
            hint="Give one in a broker URL with ?cert=PATH&key=PATH.",
        )
    if alert == "NO_APPLICATION_PROTOCOL":
        return TlsConfigurationError(
            f"{target} rejected the ALPN protocol name.",
            hint="Give the name that it documents in a broker URL with ?alpn=NAME.",
        )
    return ConduitError(
        ErrorCode.TLS_FAILED,
        f"The TLS handshake with {target} failed.",
        hint="Check that this port serves TLS, and whether it requires a client certificate.",
    )


async def _run_attempt(attempt: Callable[[], Awaitable[object]]) -> ConduitError:
    """Run `attempt`, and return the error that ended it."""
    try:
        await attempt()
    except ConduitError as error:
        return error
    except Exception:  # A bug in one connection must not stop the link permanently.
        logging.getLogger(__name__).exception("A connection ended with an unexpected error")
    return ConduitError(
        ErrorCode.LINK_LOST, "The connection ended unexpectedly.", hint="See the node's log."
    )


class Reconnector:
    """Repeats a connection attempt indefinitely, with backoff.

    An attempt connects, calls `mark_connected`, and finally raises the error that ended it.
    """

    def __init__(self) -> None:
        self._backoff = iter_backoff_delays()
        self._outage_seconds = 0.0
        self._interrupt: asyncio.Timeout | None = None
        self._connected_at: float | None = None
        self._was_unreachable = False

    async def run(
        self, attempt: Callable[[], Awaitable[object]], on_error: Callable[[ConduitError], None]
    ) -> None:
        while True:
            self._connected_at = None
            try:
                async with asyncio.timeout(None) as self._interrupt:
                    error = await _run_attempt(attempt)
                    if (task := asyncio.current_task()) and task.cancelling():
                        raise asyncio.CancelledError  # An error during cleanup replaced it.
                    on_error(error)
                    self._was_unreachable = self._connected_at is None
                    if self.get_uptime() >= STABLE_CONNECTION_SECONDS:
                        self.reset()
                    delay = get_retry_delay(error, self._backoff, self._outage_seconds)
                    self._outage_seconds += delay
                    await asyncio.sleep(delay)
            except TimeoutError:
                self.reset()
            finally:
                self._interrupt = None

    def mark_connected(self) -> None:
        self._connected_at = time.monotonic()
        if self._was_unreachable:
            self.reset()

    def get_uptime(self) -> float:
        """Return the seconds since the current attempt connected, or 0 if it has not."""
        return 0.0 if self._connected_at is None else time.monotonic() - self._connected_at

    def reset(self) -> None:
        self._backoff = iter_backoff_delays()
        self._outage_seconds = 0.0

    def handle_resume(self) -> None:
        """Cancel the current attempt or delay, and start the next attempt now."""
        if self._interrupt and not self._interrupt.expired():
            self._interrupt.reschedule(0)

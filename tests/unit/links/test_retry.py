import itertools
import ssl

from conduit.errors import ConduitError
from conduit.links.retry import classify_connect_error, get_retry_delay, iter_backoff_delays

UNREACHABLE = ConduitError("tcp_failed", "")


def test_backoff_starts_short_and_is_capped():
    delays = list(itertools.islice(iter_backoff_delays(), 50))
    assert delays[0] < 0.1
    assert 1.5 <= min(delays[10:]) < max(delays) <= 3


def test_delay_grows_with_the_outage():
    assert get_retry_delay(UNREACHABLE, iter_backoff_delays(), outage_seconds=0) < 0.1
    assert 15 <= get_retry_delay(UNREACHABLE, iter_backoff_delays(), outage_seconds=600) <= 30
    assert 30 <= get_retry_delay(UNREACHABLE, iter_backoff_delays(), outage_seconds=1e6) <= 60


def test_rejected_login_and_untrusted_certificate_are_retried_slowly():
    untrusted = classify_connect_error(ssl.SSLCertVerificationError("expired"), "mqtts://lab")
    for error in (ConduitError("broker_refused", ""), untrusted):
        assert get_retry_delay(error, iter_backoff_delays()) >= 15

"""Sends one notification with Apprise, in a process of its own so that the node stays small.

Stdin holds JSON: `url`, and unless the URL is only to be checked, `title` and `body`. The result is
the exit status alone, since Apprise's messages can contain parts of the URL.
"""

import json
import sys

lazy import apprise
lazy import truststore

EXIT_NOT_SENT = 10
EXIT_INVALID_URL = 11


def main() -> int:
    request = json.load(sys.stdin.buffer)
    truststore.inject_into_ssl()  # Before Apprise imports `requests`, which has its own CAs.
    client = apprise.Apprise()
    if not client.add(request["url"]):
        return EXIT_INVALID_URL
    if "body" not in request:
        return 0
    result = client.notify(
        request["body"],
        request["title"],
        body_format=apprise.NotifyFormat.TEXT,
        interpret_escapes=False,
    )
    return 0 if result else EXIT_NOT_SENT


if __name__ == "__main__":
    sys.exit(main())

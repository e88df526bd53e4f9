"""The topics of open mode. All are under one prefix, which the template determines."""

import re
from functools import lru_cache

from conduit.errors import ConduitError, ErrorCode
from conduit.model.names import quote_text

DEFAULT_TEMPLATE = "hermes/agents/{from}/{to}/msg"

_LEVEL_PATTERN = re.compile(r"[A-Za-z0-9._-]{1,64}")
_MAX_LEVELS = 12


def _is_literal_topic(topic: str, placeholders: tuple[str, ...] = ()) -> bool:
    levels = topic.split("/")
    return len(levels) <= _MAX_LEVELS and all(
        level in placeholders or _LEVEL_PATTERN.fullmatch(level) for level in levels
    )


@lru_cache(maxsize=1024)
def expand_template(template: str, sender: str, recipient: str) -> str:
    """Substitute the names. A card may write `+` for `{from}`, as its subscription does."""
    names = {"{from}": sender, "+": sender, "{to}": recipient}
    return "/".join(names.get(level, level) for level in template.split("/"))


class TopicScheme:
    """Builds and parses the topics that follow from `template`."""

    def __init__(self, template: str) -> None:
        self.template = template.strip()
        levels = self.template.split("/")
        if (
            not _is_literal_topic(self.template, ("{from}", "{to}"))
            or levels.count("{to}") != 1
            or levels.count("{from}") > 1
            or levels[0].startswith("{")
            or levels[-1] in ("res", "card")
        ):
            raise ConduitError(
                ErrorCode.INVALID_TOPIC,
                f"{quote_text(template)} is not a topic template.",
                hint="Start with a fixed level, give {to} and any {from} a level each, use only "
                "letters, digits, '.', '_' and '-', and do not end in res or card. "
                f"The default is {DEFAULT_TEMPLATE}",
            )
        self.prefix = "/".join(levels[: 1 if levels[1].startswith("{") else 2])

    def get_request_topic(self, sender: str, recipient: str) -> str:
        return expand_template(self.template, sender, recipient)

    def get_response_topic(self, requester: str, responder: str) -> str:
        return f"{self.prefix}/{responder}/{requester}/res"

    def get_card_topic(self, name: str) -> str:
        return f"{self.prefix}/{name}/card"

    def get_node_topic(self, token: str, purpose: str) -> str:
        return f"{self.prefix}/{token}/{purpose}"

    def list_near_miss_filters(self, display_name: str) -> list[str]:
        """Return filters for misaddressed requests to an agent, the most likely first.

        One filter for the whole prefix would receive all of a public broker's traffic, and would
        stop the broker from ever reporting that a topic has no subscribers.
        """
        name = display_name.lower()
        variants = dict.fromkeys(
            [name, display_name, name.capitalize(), name.title(), name.upper()]
        )
        return [f"{self.prefix}/{gap}{variant}/#" for variant in variants for gap in ("", "+/")]

    def split_levels(self, topic: str) -> list[str]:
        """Return the levels after the prefix, or none for a topic outside it."""
        has_prefix = topic.startswith(f"{self.prefix}/")
        return topic[len(self.prefix) + 1 :].split("/") if has_prefix else []

    def is_allowed_in_card(self, topic: str, *, is_template: bool) -> bool:
        """Whether a peer's card may name `topic`, which must be under the prefix."""
        placeholders = ("{from}", "{to}", "+") if is_template else ()
        return bool(self.split_levels(topic)) and _is_literal_topic(topic, placeholders)

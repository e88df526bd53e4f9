"""An outside agent's card: its locations, its security schemes and its conduit equivalent."""

import ipaddress
from base64 import b64encode

import httpx
from a2a.types import AgentCard, AgentSkill, SecurityScheme
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH

from conduit import limits
from conduit.bridges.a2a.call_errors import NotAcceptedError
from conduit.bridges.a2a.http_transport import build_other_origin_error
from conduit.bridges.a2a.parts import BINDINGS
from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import TEXT_METHOD, Card, Method
from conduit.model.names import format_list, quote_text

CARD_PATHS = (AGENT_CARD_WELL_KNOWN_PATH, "/.well-known/agent.json")  # The second predates 0.3.
_MAX_SKILLS = 100


def parse_agent_url(text: str) -> str:
    """Normalize an agent's or a card's URL. No error quotes `text`, which may contain a secret."""
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL, ValueError:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
        raise ConduitError(
            ErrorCode.INVALID_URL,
            "The agent's URL is not an HTTP URL.",
            hint="Write it like http://127.0.0.1:9999.",
        )
    if url.userinfo or url.query:
        raise ConduitError(
            ErrorCode.INVALID_URL,
            "The URL has credentials or a query, which other users could see.",
            hint="Remove them, and give --token-file FILE.",
        )
    return str(url.copy_with(fragment=None)).removesuffix(AGENT_CARD_WELL_KNOWN_PATH).rstrip("/")


def list_card_urls(url: str) -> list[str]:
    """Return the URLs at which to look for the card, most likely first."""
    well_known_urls = [url + path for path in CARD_PATHS]
    return [url, *well_known_urls] if url.endswith(".json") else [*well_known_urls, url]


def build_auth_headers(card: AgentCard, token: str, url: str) -> dict[str, str]:
    """Return the headers that present `token` under the card's first supported security scheme."""
    alternatives = [list(requirement.schemes) for requirement in card.security_requirements]
    is_required = bool(alternatives) and all(alternatives)
    if not token:
        if is_required:
            raise NotAcceptedError(
                ErrorCode.AGENT_REFUSED,
                f"{url} requires credentials.",
                hint="Put its token or API key in a file, and give --token-file FILE.",
            )
        return {}
    # Some cards declare schemes and no requirements.
    names = [name for group in alternatives for name in group] or sorted(card.security_schemes)
    for name in names:
        if headers := _build_scheme_headers(card.security_schemes.get(name), token):
            return headers
    if is_required:
        raise NotAcceptedError(
            ErrorCode.NOT_SUPPORTED,
            f"conduit supports none of the security schemes of {url}: {format_list(names)}.",
            hint="If it also takes the token in a header, name that with --token-header NAME.",
        )
    return build_bearer_headers(token)


def build_bearer_headers(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


def _build_scheme_headers(scheme: SecurityScheme | None, token: str) -> dict[str, str]:
    if scheme is None or scheme.WhichOneof("scheme") in (
        None,
        "oauth2_security_scheme",
        "open_id_connect_security_scheme",
    ):
        return build_bearer_headers(token)
    api_key, http_scheme = scheme.api_key_security_scheme, scheme.http_auth_security_scheme.scheme
    match api_key.location.lower(), http_scheme.lower():
        case "header", _ if api_key.name:
            return {api_key.name: token}
        case "cookie", _ if api_key.name:
            return {"Cookie": f"{api_key.name}={token}"}
        case _, "bearer":
            return build_bearer_headers(token)
        case _, "basic":
            return {"Authorization": f"Basic {b64encode(token.encode()).decode()}"}
    return {}


def check_required_extensions(card: AgentCard, url: str) -> None:
    for extension in card.capabilities.extensions:
        if extension.required:
            raise NotAcceptedError(
                ErrorCode.NOT_SUPPORTED,
                f"{url} requires the extension {quote_text(extension.uri)}, which conduit lacks.",
            )


def restrict_interfaces(card: AgentCard, url: str) -> None:
    """Keep the HTTP interfaces on the host of `url`, and give them its scheme and port."""
    base_url, interfaces, foreign_url = httpx.URL(url), [], ""
    for interface in card.supported_interfaces:
        if interface.protocol_binding not in BINDINGS:
            continue
        try:
            interface_url = base_url.join(interface.url)
        except httpx.InvalidURL, ValueError:
            continue
        # An agent behind a tunnel, a container's port or a TLS proxy knows only its inner address.
        if interface_url.host == base_url.host or _is_local_host(interface_url.host):
            interface.url = str(base_url.copy_with(raw_path=interface_url.raw_path))
            interfaces.append(interface)
        else:
            foreign_url = interface.url
    if foreign_url and not interfaces:
        raise build_other_origin_error(f"The card at {url} sends callers", foreign_url)
    del card.supported_interfaces[:]
    card.supported_interfaces.extend(interfaces)


def _is_local_host(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def convert_card(name: str, agent_card: AgentCard) -> Card:
    """Return the conduit card called `name`, whose methods are the agent's skills."""
    methods = {TEXT_METHOD: Method("Any text. The agent selects the skill.")}
    for skill in agent_card.skills[:_MAX_SKILLS]:
        if 0 < len(skill.id) <= limits.METHOD_LENGTH and skill.id.isprintable():
            methods[skill.id] = _convert_skill(skill)
    tags = dict.fromkeys(tag[:64] for skill in agent_card.skills for tag in skill.tags)
    return Card(
        name,
        description=agent_card.description[:2000],
        agent_type="a2a",
        capabilities=list(tags)[:_MAX_SKILLS],
        metadata={"title": agent_card.name[:120], "version": agent_card.version[:64]},
        methods=methods,
    )


def _convert_skill(skill: AgentSkill) -> Method:
    """A skill has no schema, so the method's schema only holds an example for `conduit agents`."""
    text = skill.examples[0][:100] if skill.examples else "your text"
    return Method((skill.description or skill.name)[:400], {"examples": [{"text": text}]})

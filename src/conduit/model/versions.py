"""What a node can say about a peer that it last knew to speak another protocol version."""


def describe_version_mismatch(
    peer_name: str, peer_version: int, own_name: str, own_version: int
) -> str:
    """The peer may have been upgraded since `peer_version` was recorded, and be offline now."""
    advice = f"Upgrade conduit on {own_name}."
    if peer_version < own_version:
        advice = f"Upgrade conduit on {peer_name}, or if that is done, bring it online."
    return (
        f"{peer_name} has not been heard on protocol {own_version}, which this node speaks, so its "
        f"messages wait. Its last known protocol is {peer_version}. {advice}"
    )

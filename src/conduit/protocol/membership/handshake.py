"""Inviting and joining: a `JoinRequest` with the code's secret, answered by a `JoinResponse`."""

from collections.abc import Callable

from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.invitation_code import InvitationCode
from conduit.model.message import ErrorInfo
from conduit.model.names import format_list, parse_name, sanitize_name
from conduit.model.transport import Transport
from conduit.protocol.environment import Environment
from conduit.protocol.events import OutboundFrame
from conduit.protocol.membership.invitations import (
    InvitationTable,
    InvitationTerms,
    create_code_error,
)
from conduit.protocol.membership.records import get_record_id, verify_pairing
from conduit.protocol.membership.team import Membership, NodeInfo, Role
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.crypto import (
    PROTOCOL_VERSION,
    FrameKind,
    StaticCipher,
    get_claimed_sender_key,
    get_node_id,
)


class JoinAttempt:
    """One attempt to join. `response` is set once the inviter has answered."""

    def __init__(
        self, code: InvitationCode, cipher: StaticCipher, request: wire.JoinRequest
    ) -> None:
        self.code = code
        self.cipher = cipher
        self.request = request
        self.inviter_id = get_node_id(code.key)
        self.response: wire.JoinResponse | None = None


class JoinHandshake:
    """Both sides of pairing."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        is_name_taken: Callable[[str], bool],
        send_frame: Callable[[OutboundFrame], None],
    ) -> None:
        self._environment = environment
        self._membership = membership
        self._is_name_taken = is_name_taken
        self._send_frame = send_frame
        self.invitations = InvitationTable(environment)
        self.attempt: JoinAttempt | None = None

    def create_invitation(
        self, broker: str, addresses: list[str], agents: list[str], terms: InvitationTerms
    ) -> InvitationCode:
        """With `agents`, the code admits a guest of those agents."""
        self._membership.check_full_member("invite")
        secret, expires = self.invitations.create(agents, terms)
        public_key = self._membership.identity.public_key
        return InvitationCode(
            public_key, secret, expires, bool(agents), broker, addresses, PROTOCOL_VERSION
        )

    def check_code(self, code: InvitationCode, name: str) -> None:
        """Refuse to join as `name` where no response of the inviter's could make that work."""
        membership, inviter_id = self._membership, get_node_id(code.key)
        if code.key == membership.identity.public_key:
            raise ConduitError(
                ErrorCode.INVALID_CODE,
                "That leads back to this same node.",
                hint="Pair it with another machine, or another CONDUIT_HOME.",
            )
        if code.protocol_version != PROTOCOL_VERSION:
            older = "that node" if code.protocol_version < PROTOCOL_VERSION else "this node"
            raise ConduitError(
                ErrorCode.UPGRADE_REQUIRED,
                f"The inviting node speaks protocol {code.protocol_version}, and this one "
                f"protocol {PROTOCOL_VERSION}.",
                hint=f"Upgrade conduit on {older}, and get a new code.",
            )
        if not (code.guest or membership.is_member(inviter_id)):
            membership.check_full_member("join its team to another")
        if name != membership.name and not membership.is_alone:
            raise ConduitError(
                ErrorCode.INVALID_NAME,
                f"This node's peers know it as '{membership.name}', so it keeps that name.",
                hint="Join without choosing a name. To rename it, first run on another member: "
                f"conduit remove {membership.name}",
            )
        if inviter_id in membership.nodes and inviter_id in membership.removed_ids:
            raise ConduitError(
                ErrorCode.NOT_ALLOWED,
                f"That code is from {membership.get_name(inviter_id)}, which was removed from "
                "this team.",
                hint="Invite it from here instead.",
            )

    def begin_attempt(self, code: InvitationCode, name: str, merge: bool) -> JoinAttempt:
        self.check_code(code, name)
        environment, membership = self._environment, self._membership
        cipher = membership.identity.create_cipher(code.key, environment.get_random_bytes)
        if cipher is None:
            raise create_code_error(ErrorCode.INVALID_CODE, "The code holds no usable key.")
        attestation, teammates = None, {}
        if not code.guest:
            attestation = membership.create_attestation(code.key, name)
            teammates = {node_id: membership.get_name(node_id) for node_id in membership.member_ids}
        attempt_id = environment.get_random_id()
        request = wire.JoinRequest(code.secret, attempt_id, name, attestation, teammates, merge)
        self.attempt = JoinAttempt(code, cipher, request)
        return self.attempt

    def cancel_attempt(self) -> None:
        self.attempt = None

    def send_request(self, transport: Transport) -> None:
        if attempt := self.attempt:
            self._send(transport, attempt.inviter_id, attempt.cipher, attempt.request)

    def receive_frame(self, transport: Transport, frame: bytes) -> str | None:
        """Apply a handshake frame. Return the id of the node that it paired, if any."""
        membership, key = self._membership, get_claimed_sender_key(frame)
        cipher = membership.identity.create_cipher(key, self._environment.get_random_bytes)
        item = codec.decode_static_key_item(cipher.decrypt_frame(frame) if cipher else None)
        if isinstance(item, wire.JoinResponse):
            return self._receive_response(key, item)
        if not (cipher and isinstance(item, wire.JoinRequest)):
            return None
        revision = membership.revision
        try:
            response = wire.JoinResponse(item.attempt, membership.name, self._admit(key, item))
        except ConduitError as error:
            response = wire.JoinResponse(item.attempt, "", error=ErrorInfo.of(error))
        self._send(transport, get_node_id(key), cipher, response)
        return get_node_id(key) if membership.revision != revision else None

    def _admit(self, key: bytes, request: wire.JoinRequest) -> wire.Pairing | None:
        """Redeem the invitation for the node with `key`. Return its pairing, if a member."""
        membership, node_id = self._membership, get_node_id(key)
        invitation = self.invitations.get(request.secret)
        known = membership.nodes.get(node_id)
        is_current = known is not None and known.role != Role.FORMER
        if node_id in invitation.joins and is_current:  # The first response was lost.
            return membership.pairings.get(invitation.joins[node_id])
        self.invitations.check_open(invitation)
        if node_id in invitation.joins and node_id not in membership.removed_ids:
            cause = "This node has used this code, and its access has ended."
            raise create_code_error(ErrorCode.USED_CODE, cause)
        if node_id in membership.removed_ids:
            raise ConduitError(ErrorCode.REMOVED, "This node was removed from that team.")
        name = parse_name(request.name)
        if not is_current and self._is_name_taken(name):
            raise ConduitError(
                ErrorCode.NAME_TAKEN,
                f"The name '{name}' is taken there.",
                hint=f"Join under another. If this machine replaces the old {name}, first remove "
                "that node on a member.",
                example=Example("join", "CODE", name=f"{name[:60]}-2"),
            )
        pairing, terms = None, invitation.terms
        if not invitation.agents:
            pairing = self._admit_member(key, name, request, is_worker=terms.is_worker)
        elif known and known.role in (Role.MEMBER, Role.HOST):
            cause = f"This node is already a {known.role} of that one, so it cannot be its guest."
            raise ConduitError(ErrorCode.NOT_ALLOWED, cause)
        else:
            expires_at = (
                terms.access_duration and self._environment.clock.now + terms.access_duration
            )
            agents = sorted({*invitation.agents})
            membership.put_non_member(NodeInfo(key, name, Role.GUEST, agents, expires_at))
        self.invitations.record_join(
            request.secret, node_id, get_record_id(pairing) if pairing else ""
        )
        return pairing

    def _admit_member(
        self, key: bytes, name: str, request: wire.JoinRequest, *, is_worker: bool
    ) -> wire.Pairing:
        membership = self._membership
        own = membership.create_attestation(key, membership.name, name if is_worker else "")
        pairing = wire.Pairing(own, request.attestation) if request.attestation else None
        if not (pairing and verify_pairing(pairing) and pairing.joiner.name == name):
            raise create_code_error(ErrorCode.CODE_UNKNOWN, "The request to join is not genuine.")
        is_same_team = membership.identity.node_id in request.teammates
        if not (is_same_team or membership.is_member(get_node_id(key))):
            if is_worker and request.teammates:
                raise ConduitError(
                    ErrorCode.NOT_ALLOWED,
                    "This code admits a worker, and a node that has a team cannot become one.",
                    hint="Use another CONDUIT_HOME, or get a member's invitation.",
                )
            self._check_merge(name, request)
        membership.merge([pairing], [])
        membership.set_removal_notice("")
        return pairing

    def _check_merge(self, name: str, request: wire.JoinRequest) -> None:
        membership = self._membership
        own_names = list(map(membership.get_name, membership.member_ids))
        known_ids = {*membership.member_ids, *membership.removed_ids}
        new_names = [name for id, name in request.teammates.items() if id not in known_ids]
        if own_names and new_names and not request.merge:
            raise ConduitError(
                ErrorCode.TEAM_MERGE_REQUIRED,
                "Both nodes have teams. Joining would give "
                f"{format_list([membership.name, *own_names], 50)} and "
                f"{format_list([name, *new_names], 50)} access to each other.",
                hint="If you mean that, merge the teams.",
                example=Example("join", "CODE", merge=True),
            )
        if conflicts := list(filter(self._is_name_taken, new_names)):
            raise ConduitError(
                ErrorCode.NAME_TAKEN,
                f"Both teams have a node named {format_list(conflicts)}.",
                hint="Remove one of each first.",
            )

    def _receive_response(self, key: bytes, response: wire.JoinResponse) -> str | None:
        attempt, membership = self.attempt, self._membership
        if not attempt or (key, response.attempt) != (attempt.code.key, attempt.request.attempt):
            return None
        pairing = None if attempt.code.guest else response.pairing
        is_valid_pairing = (
            pairing is not None
            and (pairing.inviter.key, pairing.joiner.key) == (key, membership.identity.public_key)
            and verify_pairing(pairing)
        )
        if not (response.error or attempt.code.guest or is_valid_pairing):
            return None
        self.attempt, attempt.response = None, response
        if response.error:
            return None
        membership.set_removal_notice("")
        # If an earlier response was lost, the team already knows this node by the name given then.
        name = pairing.joiner.name if pairing else attempt.request.name
        if name != membership.name:
            membership.rename(name)
        if pairing:
            membership.merge([pairing], [])
        else:
            membership.put_non_member(NodeInfo(key, sanitize_name(response.name), Role.HOST))
        return attempt.inviter_id

    def _send(self, transport: Transport, to: str, cipher: StaticCipher, item: wire.Item) -> None:
        frame = cipher.encrypt_frame(FrameKind.HANDSHAKE, codec.encode(item))
        self._send_frame(OutboundFrame(transport, to, frame))

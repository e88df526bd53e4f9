"""The engine's interface for this node's identity, pairing and removal."""

from contextlib import suppress

import msgspec

from conduit.model.invitation_code import InvitationCode
from conduit.model.transport import Transport
from conduit.protocol.discovery.profiles import GUESTS_KEY, Guest
from conduit.protocol.engine.parts import EngineParts
from conduit.protocol.membership.handshake import JoinAttempt
from conduit.protocol.membership.invitations import Invitation, InvitationTerms
from conduit.protocol.wire import codec


class TeamInterface(EngineParts):
    """Other nodes are identified by their node ids, and this one also by LOCAL_NODE_ID."""

    @property
    def node_name(self) -> str:
        return self._membership.name

    @property
    def node_id(self) -> str:
        return self._membership.identity.node_id

    @property
    def client_id(self) -> str:
        """A secret that is stable for this identity, from which MQTT client ids derive."""
        return self._membership.identity.client_id

    @property
    def is_alone(self) -> bool:
        """Whether this node has no member, guest or host."""
        return self._membership.is_alone

    def is_member(self, node_id: str) -> bool:
        return not node_id or self._membership.is_member(node_id)

    def get_node_name(self, node_id: str) -> str:
        return self._membership.get_name(node_id)

    def find_node_id(self, name: str) -> str | None:
        """Return the id of the current peer with this name."""
        return self._membership.find_node_id(name)

    def list_removed_ids(self) -> list[str]:
        return self._membership.removed_ids

    @property
    def team_role(self) -> str:
        return "worker" if self.is_worker(self.node_id) else "member"

    @property
    def removal_notice(self) -> str:
        """Says who removed this node, until it next joins. Otherwise empty."""
        return self._membership.removal_notice

    def is_worker(self, node_id: str) -> bool:
        return node_id in self._membership.worker_ids

    def check_full_member(self, action: str) -> None:
        """Refuse `action`, such as "invite", if this node is a worker."""
        self._membership.check_full_member(action)

    def list_guests(self) -> list[tuple[str, Guest]]:
        """Return the guests of every member, each with its host's node id."""
        guests = []
        for node_id in (self.node_id, *self._membership.member_ids):
            with suppress(*codec.DECODE_ERRORS):
                entry = self._profiles.get_profile(node_id).entries.get(GUESTS_KEY, b"[]")
                guests += [
                    (node_id, guest) for guest in msgspec.json.decode(entry, type=list[Guest])
                ]
        return guests

    def create_invitation(
        self,
        broker: str,
        addresses: list[str],
        agents: list[str],
        terms: InvitationTerms | None = None,
    ) -> InvitationCode:
        """With `agents`, the code admits a guest of those agents."""
        self._environment.begin_command()
        return self._handshake.create_invitation(
            broker, addresses, agents, terms or InvitationTerms()
        )

    def list_invitations(self) -> dict[str, Invitation]:
        return self._handshake.invitations.list_by_id()

    def revoke_invitation(self, invitation_id: str) -> None:
        """Nodes that have joined with it stay."""
        self._environment.begin_command()
        self._handshake.invitations.revoke(invitation_id)

    def delete_invitation(self, code: InvitationCode) -> None:
        self._environment.begin_command()
        self._handshake.invitations.delete(code)

    def check_invitation(self, code: InvitationCode, name: str) -> None:
        """Raise if joining as `name` cannot work, whatever the inviter answers."""
        self._handshake.check_code(code, name)

    def begin_join(self, code: InvitationCode, name: str, *, merge: bool = False) -> JoinAttempt:
        """Start an attempt. Repeat `send_join_request` until its `response` is set."""
        self._environment.begin_command()
        return self._handshake.begin_attempt(code, name, merge)

    def send_join_request(self, transport: Transport) -> None:
        self._environment.begin_command()
        self._handshake.send_request(transport)

    def cancel_join(self) -> None:
        self._handshake.cancel_attempt()

    def list_dependent_members(self, node_id: str) -> list[str]:
        """Return the members that this node can reach only through `node_id`."""
        return [
            member_id
            for member_id in self._membership.member_ids
            if member_id != node_id
            and self._router.has_route(member_id)
            and not self._router.has_route(member_id, without_node_id=node_id)
        ]

    def remove_node(self, node_id: str) -> None:
        self._environment.begin_command()
        if self._membership.is_member(node_id):
            self.check_full_member("remove a node")
        self._team.remove_node(node_id)

    def list_unconfirmed_members(self, removed_id: str) -> list[str]:
        """Return the members whose profiles do not yet show the removal of a member."""
        if removed_id not in self._membership.removed_ids:
            return []
        return [
            member_id
            for member_id in self._membership.member_ids
            if removed_id not in self._profiles.get_routes(member_id).removed_ids
        ]

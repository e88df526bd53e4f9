"""Constructing the engine's parts, each from the parts that it uses."""

from conduit.model.message import PendingItem
from conduit.protocol.delivery.admission import Admission
from conduit.protocol.delivery.chains import ChainTracker
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.expiry import ExpiryTimer
from conduit.protocol.delivery.file_offers import FileOffers
from conduit.protocol.delivery.mailboxes import Mailboxes
from conduit.protocol.delivery.quotas import GuestQuota
from conduit.protocol.delivery.rate_limits import RateLimiter
from conduit.protocol.delivery.receiver import Receiver
from conduit.protocol.delivery.restoration import Restoration, begin_incarnation
from conduit.protocol.delivery.sender import Sender
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.discovery.profiles import ProfileStore
from conduit.protocol.discovery.registry import Registry
from conduit.protocol.engine.frame_handler import FrameHandler
from conduit.protocol.engine.team_changes import TeamCoordinator
from conduit.protocol.environment import Dependencies, Environment
from conduit.protocol.events import MailboxReopened
from conduit.protocol.gossip.load import LoadTracker
from conduit.protocol.gossip.synchronizer import Synchronizer
from conduit.protocol.jobs.cancellation import Canceller
from conduit.protocol.jobs.deadlocks import DeadlockDetector
from conduit.protocol.jobs.failover import Failover
from conduit.protocol.jobs.held import HeldMessages
from conduit.protocol.jobs.output import OutputStreams
from conduit.protocol.jobs.pool_workers import PoolWorkers
from conduit.protocol.jobs.pools import PoolScheduler
from conduit.protocol.jobs.timeouts import JobTimeouts
from conduit.protocol.membership.handshake import JoinHandshake
from conduit.protocol.membership.team import Membership
from conduit.protocol.rooms.catalog import RoomCatalog
from conduit.protocol.rooms.posts import PostDistributor
from conduit.protocol.rooms.sequencer import RoomSequencer
from conduit.protocol.transport.frames import FrameBuilder
from conduit.protocol.transport.monitor import PeerMonitor
from conduit.protocol.transport.path_validation import PathValidator
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.transport.relay import Relay
from conduit.protocol.transport.routing import Router
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.keyring import Keyring


class EngineParts:
    """Loads a node's state from its storage. Recovery from any failure is a new instance."""

    def __init__(self, dependencies: Dependencies, initial_name: str) -> None:
        """`initial_name` names the node if the storage is empty."""
        self._environment = environment = Environment(dependencies)
        self._storage = storage = environment.storage

        backup_time = begin_incarnation(environment)
        self._membership = membership = Membership(environment, initial_name)
        self._profiles = profiles = ProfileStore(environment, membership)
        published_cards = profiles.own.cards.by_mailbox.values()
        self._registry = registry = Registry(environment, membership.name, published_cards)
        self._directory = directory = Directory(membership, registry, profiles)

        self._state_machine = state_machine = MessageStateMachine(environment)
        self._keyring = keyring = Keyring(environment, membership.identity)
        self._peers = peers = PeerTable(
            environment, membership, keyring, state_machine.mark_transmitted, self._repeat_requests
        )

        self._admission = admission = Admission(
            environment, membership, registry, directory, state_machine, self._reopen_mailbox
        )
        self._rate_limiter = RateLimiter(
            environment, membership, state_machine, self._reopen_mailbox
        )
        self._mailboxes = mailboxes = Mailboxes(
            environment, state_machine, admission, self._rate_limiter, self._reopen_mailbox
        )
        chains = ChainTracker(environment, membership.identity.node_id)
        self._dispatcher = dispatcher = Dispatcher(
            environment, membership, state_machine, admission, self._rate_limiter, mailboxes, chains
        )
        self._restoration = Restoration(environment, peers, state_machine, dispatcher)
        self._quota = GuestQuota(environment, membership)
        self._receiver = receiver = Receiver(
            environment, membership, state_machine, admission, self._quota, mailboxes, dispatcher
        )
        self._loads = LoadTracker(
            environment,
            membership,
            peers,
            state_machine.get_unread_counts,
            dispatcher.get_busy_since,
            dispatcher.count_foreign_jobs,
        )
        self._held = held = HeldMessages(environment, peers, state_machine, dispatcher)
        failover = Failover(environment, peers, state_machine, held)
        self._pool_workers = workers = PoolWorkers(
            directory, peers, self._loads, state_machine, dispatcher
        )
        self._pools = pools = PoolScheduler(
            environment,
            directory,
            peers,
            state_machine,
            mailboxes,
            dispatcher,
            workers,
            held,
            failover,
        )
        self._sender = sender = Sender(
            environment,
            registry,
            directory,
            peers,
            state_machine,
            admission,
            chains,
            dispatcher,
            pools,
            failover,
        )
        self._canceller = Canceller(storage, state_machine, sender, receiver)
        self._timeouts = JobTimeouts(environment, dispatcher, receiver)
        self._output = OutputStreams(environment, peers)
        self._deadlocks = DeadlockDetector(
            environment, membership, directory, peers, chains, dispatcher, receiver, workers, pools
        )
        self._expiry = ExpiryTimer(environment, state_machine, mailboxes, sender, receiver)

        self._router = router = Router(storage, membership, profiles, peers)
        self._frames = frames = FrameBuilder(
            environment, membership, profiles, peers, router, sender.handle_accepted
        )
        relay = Relay(membership, peers, router, frames)
        self._monitor = monitor = PeerMonitor(environment, peers, router, relay)
        self._synchronizer = synchronizer = Synchronizer(
            environment,
            membership,
            registry,
            profiles,
            keyring,
            peers,
            router,
            monitor,
        )
        self._handshake = JoinHandshake(
            environment, membership, directory.is_namespace, frames.add_frame
        )
        self._team = TeamCoordinator(
            environment,
            membership,
            self._handshake,
            registry,
            peers,
            router,
            monitor,
            synchronizer,
            state_machine,
            sender,
            receiver,
        )
        self._path_validator = PathValidator(environment, router)
        self._frame_handler = FrameHandler(
            environment,
            membership,
            peers,
            frames,
            relay,
            monitor,
            synchronizer,
            self._loads,
            self._path_validator,
            self._team,
            sender,
            receiver,
        )
        self._file_offers = FileOffers(storage, membership, directory, peers, admission)
        self._frame_handler.add_item_handlers(
            {
                wire.FileOffer: self._file_offers.handle_offer,
                wire.OutputRequest: self._output.handle_request,
                wire.OutputChunk: self._output.handle_chunk,
                wire.WaitReport: self._deadlocks.handle_report,
            }
        )
        self._room_catalog = catalog = RoomCatalog(storage, membership, profiles)
        self._posts = PostDistributor(
            environment, membership, directory, state_machine, dispatcher, catalog
        )
        self._sequencer = RoomSequencer(
            environment,
            membership,
            directory,
            peers,
            synchronizer,
            state_machine,
            receiver,
            self._posts,
        )
        self._team.update_peers()
        if backup_time is not None:
            self._recover_from_backup(backup_time)
        for row_id, item, node_id, *stream in storage.load_pending_items():
            if item == PendingItem.HELD and (message := storage.get_message(row_id)):
                pools.hold(message)
            elif peer := peers.connections.get(node_id):
                peer.outbox.restore(row_id, item, *stream)
            elif item == PendingItem.REPORT and (message := storage.get_message(row_id)):
                state_machine.set_report_pending(message, False)  # It ended as the team was left.
        environment.begin_command()

    def _recover_from_backup(self, created_at: float) -> None:
        """Allow for all that the node may have done since the Unix time `created_at`."""
        environment, invitations = self._environment, self._handshake.invitations
        self._restoration.recover_messages(list(self._registry.cards))
        self._sequencer.skip_used_sequences(environment.clock.unix_time - created_at)
        for invitation_id, invitation in invitations.list_by_id().items():
            if invitation.is_open(environment.clock.unix_time):  # It may be used up, or revoked.
                invitations.revoke(invitation_id)
        self._membership.suspend_guests()

    def _repeat_requests(self, node_id: str) -> None:
        if peer := self._peers.connections.get(node_id):
            self._restoration.repeat_requests(peer)

    def _reopen_mailbox(self, mailbox: str) -> None:
        self._dispatcher.reopen(mailbox)
        self._environment.emit(MailboxReopened(mailbox))

"""The paths in a node's home directory. The CLI imports this module on every run."""

import os
lazy from hashlib import blake2b

from conduit.errors import ConduitError, ErrorCode
from conduit.platform import files, local_socket


class Home:
    """The home at `path`, else at CONDUIT_HOME, else at ~/.conduit."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        configured_path = path or os.environ.get("CONDUIT_HOME") or "~/.conduit"
        self.path = os.path.realpath(os.path.expanduser(configured_path))
        self.store = self.path + "/store.db"
        self.files = self.path + "/files"
        self.results = self.path + "/results"  # Messages that were too long for a model's host.
        self.log = self.path + "/node.log"
        self.run = self.path + "/run"
        self.node_lock = self.run + "/node.lock"
        self.start_lock = self.run + "/start.lock"
        self.foreground_lock = self.run + "/foreground.lock"
        self.stopped = self.run + "/stopped"  # Tells waiting clients not to restart the node.
        self.socket = self.path + "/node.sock"
        if len(os.fsencode(self.socket)) > local_socket.MAX_SOCKET_PATH_BYTES:
            directory = local_socket.get_short_socket_directory()
            _create_directory(directory)
            digest = blake2b(os.fsencode(self.path), digest_size=12).hexdigest()
            self.socket = f"{directory}/{digest}.sock"

    def create(self) -> None:
        for directory in (self.path, self.run, self.files):
            _create_directory(directory)

    def check_owner(self) -> None:
        """Refuse another user's home, since any program could be listening on its socket."""
        if files.is_owned_by_another_user(self.path):
            raise _create_ownership_error(self.path)

    def worker_lock(self, token: str) -> str:
        """Return the path that the handler `token` keeps locked until it exits."""
        return f"{self.run}/worker-{token}.lock"


def _create_directory(directory: str) -> None:
    try:
        is_private = files.create_private_directory(directory)
    except OSError as error:
        raise ConduitError(
            ErrorCode.BAD_HOME,
            f"Cannot use the directory {directory}: {error.strerror}.",
            hint="Set CONDUIT_HOME to a writable directory.",
        ) from None
    if not is_private:
        raise _create_ownership_error(directory)


def _create_ownership_error(directory: str) -> ConduitError:
    return ConduitError(
        ErrorCode.BAD_HOME,
        f"{directory} belongs to another user.",
        hint="Set CONDUIT_HOME to a directory that you own.",
    )

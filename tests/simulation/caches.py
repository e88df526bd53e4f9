"""Reuse of databases and of pure results. It saves CPU time, and changes no seed's trace."""

from contextlib import ExitStack, contextmanager
from functools import lru_cache
from unittest.mock import patch

from cryptography.hazmat.primitives.asymmetric import mlkem, x25519
from nacl import bindings

from conduit.store import schema

_MAX_CACHED_RESULTS = 256
_PURE_FUNCTIONS = (  # Of the libraries only, so that all of the product's code still runs.
    (bindings, "crypto_sign_seed_keypair"),
    (bindings, "crypto_sign_open"),
    (bindings, "crypto_sign_ed25519_pk_to_curve25519"),
    (bindings, "crypto_kx_client_session_keys"),
    (bindings, "crypto_kx_server_session_keys"),
    (mlkem.MLKEM768PrivateKey, "from_seed_bytes"),
    (mlkem.MLKEM768PublicKey, "from_public_bytes"),
    (x25519.X25519PrivateKey, "from_private_bytes"),
)
_MEMOIZED_FUNCTIONS = {
    (owner, name): lru_cache(_MAX_CACHED_RESULTS)(getattr(owner, name))
    for owner, name in _PURE_FUNCTIONS
}
_idle_databases = []


@contextmanager
def memoize_pure_functions():
    with ExitStack() as stack:
        for (owner, name), function in _MEMOIZED_FUNCTIONS.items():
            stack.enter_context(patch.object(owner, name, function))
        yield


def acquire_database():
    """Return an empty store in memory. A reused one keeps its schema and prepared statements."""
    return _idle_databases.pop() if _idle_databases else schema.connect(None)


def release_database(database):
    """Delete the data of `database`, and keep it for `acquire_database`."""
    database.rollback()
    tables = database.execute(
        "SELECT name FROM pragma_table_list "
        "WHERE schema = 'main' AND type != 'shadow' AND name NOT IN ('sqlite_schema', 'commit_log')"
    )
    for (name,) in tables.fetchall():
        database.execute(f"DELETE FROM {name}")
    _idle_databases.append(database)

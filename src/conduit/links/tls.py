"""TLS client contexts, and the CA certificates that they trust."""

import base64
import re
import ssl
from typing import Never

lazy import truststore

from conduit.links.broker_url import TlsOptions, decode_path, parse_broker
from conduit.links.retry import TlsConfigurationError

MAX_EMBEDDED_CA_BYTES = 6 * 1024


def create_client_context(options: TlsOptions | None = None) -> ssl.SSLContext:
    """Return a context that trusts the CA in `options`, or else the system's trust store."""
    options = options or TlsOptions()
    context: ssl.SSLContext
    if options.ca_file or options.ca_data:
        context = _create_context_for_ca(options)
    else:
        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if options.certificate_file:
        _load_client_certificate(context, options.certificate_file, options.key_file)
    if options.alpn:
        context.set_alpn_protocols([options.alpn])
    return context


def embed_ca(url: str) -> str:
    """Replace each `ca=PATH` in `url` with `ca_data=`, so that other machines need no file.

    A bundle larger than `MAX_EMBEDDED_CA_BYTES`, such as a system's, keeps its path.
    """

    def replace_path(match: re.Match[str]) -> str:
        certificates = read_ca_certificates(decode_path(match[1].strip()))
        if len(certificates) > MAX_EMBEDDED_CA_BYTES:
            return match[0]
        return "ca_data=" + base64.urlsafe_b64encode(certificates, padded=False).decode()

    parse_broker(url)
    return re.sub(r"(?<=[?&])ca=([^&,@]+)(?=[&,]|$)", replace_path, url.strip())


def read_ca_certificates(path: str) -> bytes:
    """Return the certificates in the PEM file `path` as concatenated DER, without any key."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            blocks = file.read().split(ssl.PEM_HEADER)[1:]
        bodies = (block.partition(ssl.PEM_FOOTER)[0] for block in blocks)
        pems = (f"{ssl.PEM_HEADER}{body}{ssl.PEM_FOOTER}" for body in bodies)
        if certificates := b"".join(map(ssl.PEM_cert_to_DER_cert, pems)):
            return certificates
    except OSError, ValueError:
        pass
    raise _create_ca_error(path)


def _create_context_for_ca(options: TlsOptions) -> ssl.SSLContext:
    certificates = options.ca_data or read_ca_certificates(options.ca_file or "")
    try:
        context = ssl.create_default_context(cadata=certificates)
    except ssl.SSLError:
        raise _create_ca_error(options.ca_file or "the URL's ca_data") from None
    # Strict mode rejects a CA with no key usage extension, as `openssl req -x509` creates.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _create_ca_error(source: str) -> TlsConfigurationError:
    return TlsConfigurationError(
        f"No certificate can be read from {source}.",
        hint="Give ?ca= the absolute path of a PEM file on this machine.",
    )


def _load_client_certificate(context: ssl.SSLContext, path: str, key_path: str | None) -> None:
    def reject_encrypted_key() -> Never:  # Without a callback, OpenSSL prompts on the terminal.
        raise TlsConfigurationError(
            f"The private key in {key_path or path} is encrypted.",
            hint="Write an unencrypted copy with `openssl pkey`, and give its path in ?key=.",
        )

    try:
        context.load_cert_chain(path, key_path, reject_encrypted_key)
    except OSError:
        raise TlsConfigurationError(
            f"No client certificate with a matching key can be read from {path}"
            + (f" and {key_path}." if key_path else "."),
            hint="Give ?cert= and &key= the absolute paths of PEM files on this machine.",
        ) from None

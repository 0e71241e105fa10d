"""The TLS context for `https://` listeners."""

import datetime
import logging
import ssl
import tempfile
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12

from frontend.config.server import ServerConfig
from protocol.errors import LoadError

logger = logging.getLogger(__name__)


def create_tls_context(config: ServerConfig) -> ssl.SSLContext:
    settings, context = config.settings, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if settings.keystore:
            password = settings.keystore_pass.encode() if settings.keystore_pass else None
            key, certificate, chain = pkcs12.load_key_and_certificates(
                config.path(settings.keystore).read_bytes(), password
            )
            if not (key and certificate):
                raise ValueError("it lacks a key or its certificate")
            _load(context, key, [certificate, *chain])
        elif settings.private_key_file and settings.certificate_file:
            context.load_cert_chain(config.path(settings.certificate_file), config.path(settings.private_key_file), "")
        elif settings.private_key_file or settings.certificate_file:
            raise ValueError("one is set without the other")
        else:
            logger.warning("No certificate is configured, so https uses a self-signed one")
            key = ec.generate_private_key(ec.SECP256R1())
            _load(context, key, [_self_sign(key)])
    except (OSError, ValueError) as error:
        keys = "keystore, which must be PKCS12" if settings.keystore else "private_key_file and certificate_file"
        raise LoadError(f"Cannot use the {keys}: {error}") from None
    return context


def _load(context: ssl.SSLContext, key: Any, certificates: list[x509.Certificate]) -> None:
    pem = serialization.Encoding.PEM
    # `ssl` reads only files. This one is private to our user, and gone at once.
    with tempfile.NamedTemporaryFile() as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        file.writelines(certificate.public_bytes(pem) for certificate in certificates)
        file.flush()
        context.load_cert_chain(file.name)


def _self_sign(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    name, now = x509.Name.from_rfc4514_string("CN=localhost"), datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=365),
    )
    return builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False).sign(
        key, hashes.SHA256()
    )

"""Mutual TLS 1.3 between collectors that have the same key file.

Python's `ssl` has no pre-shared keys before 3.13. So every collector derives the same Ed25519 key and self-signed
certificate from the key, and trusts only that certificate. Anyone who connects sees the certificate and can test
guesses of the key against it, which is why `keys.load` accepts only a random key.
"""

import ctypes
import datetime
import functools
import hmac
import os
import ssl

# The ALPN name, which tells a collector that has another key from any other TLS service.
PROTOCOL = "kvforensics-peers/2"
_MFD_CLOEXEC = 1


def identity_pem(key: bytes) -> tuple[bytes, bytes]:
    """The certificate and the private key. The certificate must be the same, byte for byte, on every node."""
    # Imported here because x509 is slow to load, and the engine waits for the collector's start.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    private_key = Ed25519PrivateKey.from_private_bytes(hmac.digest(key, b"kvforensics peer identity", "sha256"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvforensics collector")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private_key.public_key(),
        serial_number=1,
        # Valid at any time, so that the nodes' clocks do not matter.
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31, 23, 59, 59),
    ).sign(private_key, None)
    private_pem = private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return certificate.public_bytes(Encoding.PEM), private_pem


@functools.cache
def context(key: bytes, server_side: bool) -> ssl.SSLContext:
    certificate, private_key = identity_pem(key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_verify_locations(cadata=certificate.decode())
    tls.set_alpn_protocols([PROTOCOL])
    if server_side:
        tls.num_tickets = 0
    # `ssl` loads a private key only from a path, so it gets that of a file in memory. Conda's Python has no
    # os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"peer-identity", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", buffering=0) as file:
        file.write(certificate + private_key)
        tls.load_cert_chain(f"/proc/self/fd/{descriptor}")
    return tls

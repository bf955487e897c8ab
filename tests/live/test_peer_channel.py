"""The TLS channel between collectors admits only holders of the key, and never blocks."""

import contextlib
import hashlib
import os
import socket
import ssl

import pytest
from cryptography import x509

from kvforensics.collector.peers import channel, tls
from kvforensics.collector.peers.channel import ChannelError, PeerChannel, WrongKey
from tests.support import wait_for

KEY = b"k" * 32
MAX_BYTES = 1 << 23


@pytest.fixture
def socket_pair():
    """Makes pairs of connected loopback sockets."""
    with contextlib.ExitStack() as sockets, socket.create_server(("127.0.0.1", 0)) as listener:

        def connect():
            near = sockets.enter_context(socket.create_connection(listener.getsockname()))
            return near, sockets.enter_context(listener.accept()[0])

        yield connect


class Relayed:
    """A client and a server channel, whose bytes the test passes on."""

    def __init__(self, socket_pair, client_key=KEY):
        client_socket, self.client_wire = socket_pair()
        server_socket, self.server_wire = socket_pair()
        self.client = PeerChannel(client_socket, client_key, False, MAX_BYTES)
        self.server = PeerChannel(server_socket, KEY, True, MAX_BYTES)
        self.sent_by_client = b""

    def client_hello(self):
        """Up to the server's answer, which the client has yet to read."""
        self.client.flush()
        self.pass_to_server()
        self.client_wire.sendall(wait_for(lambda: self.server.poll() or available(self.server_wire), 10))

    def pass_to_server(self):
        data = self.client_wire.recv(1 << 16)
        self.sent_by_client += data
        self.server_wire.sendall(data)

    def shake_hands(self):
        self.client_hello()
        wait_for(lambda: self.client.poll() or self.client.authenticated, 10)
        self.pass_to_server()
        wait_for(lambda: self.server.poll() or self.server.authenticated, 10)
        return self

    def encrypted(self, message):
        self.client.send(message)
        self.client.flush()
        return self.client_wire.recv(1 << 16)

    def deliver(self, data):
        self.server_wire.sendall(data)
        return wait_for(self.server.poll, 10)


def available(connection):
    with contextlib.suppress(BlockingIOError):
        return connection.recv(1 << 16, socket.MSG_DONTWAIT)


def failure(peer_channel, meanwhile=lambda: None):
    with pytest.raises(ChannelError) as caught:
        wait_for(lambda: meanwhile() or peer_channel.poll() or peer_channel.authenticated, 10)
    assert not peer_channel.authenticated
    return caught.value


def handshake_step(connection):
    with contextlib.suppress(OSError):
        connection.do_handshake()


def test_messages_are_secret_and_cannot_be_replayed_or_changed(socket_pair):
    link = Relayed(socket_pair).shake_hands()
    first = link.encrypted(b"acme-1")
    assert b"acme" not in first and link.deliver(first) == [b"acme-1"]
    with pytest.raises(ChannelError, match="changed"):
        link.deliver(first)
    link = Relayed(socket_pair).shake_hands()
    changed = bytearray(link.encrypted(b"acme-1"))
    changed[10] ^= 1
    with pytest.raises(ChannelError, match="changed"):
        link.deliver(changed)


def test_both_sides_recognise_a_wrong_key(socket_pair):
    link = Relayed(socket_pair, b"another key")
    link.client_hello()
    assert type(failure(link.client)) is WrongKey
    link.pass_to_server()
    assert type(failure(link.server)) is WrongKey


def test_a_recorded_handshake_is_refused(socket_pair):
    link = Relayed(socket_pair)
    link.server_wire.sendall(Relayed(socket_pair).shake_hands().sent_by_client)
    assert type(failure(link.server)) is ChannelError


@pytest.mark.parametrize(
    ("key", "version", "error"),
    [(None, "TLSv1_3", ChannelError), (b"another key", "TLSv1_3", WrongKey), (KEY, "TLSv1_2", ChannelError)],
    ids=["no certificate", "another certificate", "TLS 1.2"],
)
def test_the_server_makes_its_own_check_of_a_client(socket_pair, key, version, error):
    context = tls.context.__wrapped__(key, False) if key else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion[version]
    context.maximum_version = ssl.TLSVersion[version]
    context.set_alpn_protocols([tls.PROTOCOL])
    near, far = socket_pair()
    near.setblocking(False)
    with context.wrap_socket(near, do_handshake_on_connect=False) as client:
        assert type(failure(PeerChannel(far, KEY, True, MAX_BYTES), lambda: handshake_step(client))) is error


def test_some_other_tls_service_is_not_a_wrong_key(socket_pair):
    context = tls.context.__wrapped__(b"another key", True)
    context.set_alpn_protocols(["http/1.1"])
    near, far = socket_pair()
    far.setblocking(False)
    with context.wrap_socket(far, server_side=True, do_handshake_on_connect=False) as server:
        assert type(failure(PeerChannel(near, KEY, False, MAX_BYTES), lambda: handshake_step(server))) is ChannelError


@pytest.mark.parametrize("server_side", [False, True])
@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", b"kvforensics peers 1\n" + bytes(32)], ids=["HTTP", "old"])
def test_plain_bytes_are_refused(socket_pair, data, server_side):
    near, far = socket_pair()
    far.sendall(data)
    assert "not the --listen of a collector of this version" in str(failure(PeerChannel(near, KEY, server_side, 100)))


def test_a_port_that_is_connected_to_itself_is_not_a_wrong_key():
    with socket.socket() as connection:
        connection.bind(("127.0.0.1", 0))
        connection.connect(connection.getsockname())
        assert type(failure(PeerChannel(connection, KEY, False, 100))) is ChannelError


def test_a_handshake_that_trickles_does_not_extend_its_deadline(socket_pair):
    link = Relayed(socket_pair)
    accepted_at = link.server.heard_at
    link.client_hello()
    assert link.server.heard_at == accepted_at
    link.server.heard_at -= channel.SILENT_SECONDS
    assert "does not answer" in str(failure(link.server))


@pytest.mark.slow
def test_a_peer_that_does_not_read_blocks_nothing_and_loses_nothing(socket_pair):
    near, far = socket_pair()
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    client = PeerChannel(near, KEY, False, MAX_BYTES)
    server = PeerChannel(far, KEY, True, MAX_BYTES)
    wait_for(lambda: client.poll() or server.poll() or server.authenticated, 10)
    message = os.urandom(MAX_BYTES)
    client.send(message)
    client.flush()
    assert client.unsent_bytes > 0
    assert wait_for(lambda: client.poll() or server.poll(), 60) == [message]


def test_a_large_message_is_refused_by_its_length(socket_pair):
    link = Relayed(socket_pair).shake_hands()
    with pytest.raises(ChannelError, match="size limit"):
        link.deliver(link.encrypted(bytes(MAX_BYTES + 1)))


def test_the_certificate_never_changes_and_is_valid_on_any_clock():
    pem, _ = tls.identity_pem(KEY)
    certificate = x509.load_pem_x509_certificate(pem)
    assert (certificate.not_valid_before_utc.timestamp(), certificate.not_valid_after_utc.year) == (0, 9999)
    # Collectors of different releases trust each other only while this holds.
    assert hashlib.sha256(pem).hexdigest()[:16] == "78004e68ee3f0aae"


def test_the_private_key_is_only_ever_in_memory(monkeypatch):
    loaded_from = []
    monkeypatch.setattr(
        ssl.SSLContext, "load_cert_chain", lambda _, path: loaded_from.append((path, os.readlink(path)))
    )
    tls.context.__wrapped__(KEY, True)
    [(path, target)] = loaded_from
    assert target.startswith("/memfd:") and not os.path.exists(path)

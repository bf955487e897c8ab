import base64
import hashlib
import random
import string

import pytest

from kvforensics.collector import keys
from kvforensics.collector.keys import why_not_random
from kvforensics.errors import BadInput

PHRASE = b"correct horse battery staple, said the cat"
SPELLINGS = {
    "openssl rand -hex 32, and our own files": lambda key: key.hex().encode() + b"\n",
    "openssl rand -hex 16": lambda key: key[:16].hex().upper().encode() + b"\r\n",
    "openssl rand -base64 32": base64.encodebytes,
    "base64 over two lines": lambda key: base64.encodebytes(hashlib.sha512(key).digest()),
    "secrets.token_urlsafe(32)": lambda key: base64.urlsafe_b64encode(key).rstrip(b"="),
    "head -c 32 /dev/urandom": lambda key: key,
}


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_random_keys_are_taken(spelling):
    chance = random.Random(0)
    assert {why_not_random(SPELLINGS[spelling](chance.randbytes(32))) for _ in range(500)} == {None}


def test_a_key_file_means_what_it_always_did(tmp_path):
    made = keys.load(tmp_path / "made")
    assert made == hashlib.blake2b((tmp_path / "made").read_bytes().strip(), digest_size=32).digest()
    raw = random.Random(0).randbytes(31)
    (tmp_path / "raw").write_bytes(raw + b" ")
    assert keys.load(tmp_path / "raw") == hashlib.blake2b(raw, digest_size=32).digest()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"hunter2hunter2hunter2\n",
        b"Tr0ub4dor&3-Tr0ub4dor&4-Summer2026!#",
        b"MyVerySecretPassword2026",
        PHRASE,
        PHRASE.hex().encode(),
        b"password12345678".hex().encode(),
        base64.b64encode(PHRASE),
        PHRASE.decode().encode("utf-16"),
        "これは私たちのクラスタの合言葉です".encode(),
        b"correcthorsebatterystaplecatmousewindowtable",
        b"CorrectHorseBatteryStapleIsOurClusterKey2026",
        b"this-is-the-key-for-the-production-cluster-01",
        (string.ascii_letters + string.digits).encode(),
        b"0" * 64,
        b"0123456789abcdef" * 2,
        b"deadbeef" * 8,
        bytes(32),
        b"\xff" * 32,
        bytes(range(200, 232)),
        bytes(range(32)).hex().encode(),
        random.Random(0).randbytes(16),
        random.Random(0).randbytes(8).hex().encode() * 4,
        random.Random(0).randbytes(5000),
    ],
    ids=lambda content: content[:20].hex(),
)
def test_anything_else_is_refused_with_the_next_step_and_is_left_as_it_is(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(BadInput, match=r"does not hold a random key .*openssl rand -hex 32"):
        keys.load(tmp_path / "key")
    assert (tmp_path / "key").read_bytes() == content

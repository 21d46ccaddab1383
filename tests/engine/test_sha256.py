"""The SHA-256 and the HMAC with which the ranks sign their requests to the store."""

import hashlib
import hmac
import random
import subprocess

import pytest

from tests.support.cxx import compiled

pytestmark = pytest.mark.more
# For each key and message, it prints the message's digest and its HMAC. Hex follows an "x".
PROGRAM = """
#include <iostream>
#include "horovod/common/gloo/sha256.h"
std::string FromHex(const std::string& text) {
  std::string bytes;
  for (size_t at = 1; at < text.size(); at += 2) bytes += std::stoi(text.substr(at, 2), 0, 16);
  return bytes;
}
int main() {
  using namespace horovod::sha256;
  for (std::string key, message; std::cin >> key >> message;) {
    const std::string bytes = FromHex(message);
    std::cout << Hex(Digest(bytes)) << " " << Hex(Hmac(FromHex(key), bytes)) << "\\n";
  }
}
"""
# The empty message, and the three examples of FIPS 180-2, appendix B.
DIGESTS = {
    b"": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    b"abc": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    b"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq": (
        "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1"
    ),
    b"a" * 1_000_000: "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0",
}
# Test cases 1, 2, 3 and 6 of RFC 4231. The last key is longer than a block.
HMACS = {
    (b"\x0b" * 20, b"Hi There"): "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7",
    (b"Jefe", b"what do ya want for nothing?"): (
        "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
    ),
    (b"\xaa" * 20, b"\xdd" * 50): (
        "773ea91e36800e46854db8ebd09181a72959098b3ef8c122d9635514ced565fe"
    ),
    (b"\xaa" * 131, b"Test Using Larger Than Block-Size Key - Hash Key First"): (
        "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54"
    ),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compiled(PROGRAM, tmp_path_factory.mktemp("sha256"))


def digests_and_hmacs(program, pairs):
    lines = "".join(f"x{key.hex()} x{message.hex()}\n" for key, message in pairs)
    words = subprocess.check_output(program, input=lines, text=True, timeout=60).split()
    return words[::2], words[1::2]


def test_the_published_digests(program):
    digests, _ = digests_and_hmacs(program, [(b"", message) for message in DIGESTS])
    assert digests == list(DIGESTS.values())


def test_the_published_hmacs(program):
    _, hmacs = digests_and_hmacs(program, HMACS)
    assert hmacs == list(HMACS.values())


def test_both_equal_pythons_at_every_length_of_the_first_blocks(program):
    rng = random.Random(0)
    pairs = [(rng.randbytes(length % 140), rng.randbytes(length)) for length in range(300)]
    digests, hmacs = digests_and_hmacs(program, pairs)
    assert digests == [hashlib.sha256(message).hexdigest() for _, message in pairs]
    assert hmacs == [hmac.new(*pair, "sha256").hexdigest() for pair in pairs]

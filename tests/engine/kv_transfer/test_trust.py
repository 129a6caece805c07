"""Who may pair, and what the pairing port does with everyone else."""

import contextlib
import hashlib
import hmac
import json
import random
import socket
import threading

import pytest

from hexinfer import EngineArgs, EngineOptions, HexinferError
from hexinfer.adapters.distributed.kv_transfer import check_address, gate, handshake, prefill
from hexinfer.domain.cache.spec import CachePlane, CacheSpec
from hexinfer.domain.dtypes import DType, Layout
from hexinfer.domain.kv_transfer.pairing import Address, Hello
from hexinfer.domain.kv_transfer.plan import Side
from support.bare_caches import check_random_bytes_arrive, decoding, paired, prefilling
from support.ranks import threaded_llm
from support.server import wait_until

ONE = Side(1, Layout.HND, 16)
SMALL = [CacheSpec((CachePlane("key", 4, 1, DType.FLOAT32),))]
SECRET = "sésame"
GREETING = b"\0hexinfer-kv/1\r\n" + bytes(32)
HELLO = Hello("a" * 32, ONE, {}).as_json()


def mac(greetings, side, number=0, text=b""):
    """As the docs give it."""
    key = hmac.new(SECRET.encode(), greetings, hashlib.sha256).digest()
    return hmac.new(key, side + number.to_bytes(8, "little") + text, hashlib.sha256).digest()


def dial(server):
    return socket.create_connection(Address.parse("", server.connector.address), 20)


def read(connection, count=1 << 16):
    """That many bytes, or all that come before it closes."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while len(data) < count and (part := connection.recv(count - len(data))):
            data += part
    return data


def greet(connection):
    connection.sendall(GREETING)
    return GREETING + read(connection, len(GREETING))


@pytest.fixture
def stores(monkeypatch):
    """The address of each store that a prefill server has opened."""
    opened, open_store = [], prefill.open_store

    def recording(host):
        store, address = open_store(host)
        opened.append(address)
        return store, address

    monkeypatch.setattr(prefill, "open_store", recording)
    return opened


@pytest.mark.parametrize(("ours", "theirs"), [(SECRET, "other"), (SECRET, None), (None, SECRET)])
def test_another_secret_is_refused_in_both_logs_before_any_transport(ours, theirs, stores, caplog):
    with (
        prefilling(SMALL, ONE, kv_secret=ours) as server,
        decoding(SMALL, ONE, server.connector.address, kv_secret=theirs) as decode,
        pytest.raises(HexinferError, match=r"differ in their secret.*--kv-secret"),
    ):
        decode.wait_for_peers()
    assert "Refused 127.0.0.1, which has another secret" in caplog.text
    assert not stores and SECRET not in caplog.text


def test_the_store_closes_once_the_ranks_have_met(stores):
    def is_free(address):
        with contextlib.suppress(OSError), socket.create_server(address):
            return True

    with paired(SMALL, Side(2, Layout.HND, 16), Side(2, Layout.NHD, 16), kv_secret=SECRET) as pair:
        wait_until(lambda: is_free(*stores))
        check_random_bytes_arrive(SMALL, *pair, range(16), [1], [2])


def test_a_proof_serves_once_and_a_wrong_one_gets_none_back(caplog):
    with prefilling(SMALL, ONE, kv_secret=SECRET) as server:
        with dial(server) as first:
            greetings = greet(first)
            for byte in mac(greetings, b"D"):
                first.sendall(bytes([byte]))
            assert read(first, 32) == mac(greetings, b"P")
        for _ in range(3):
            with dial(server) as again:
                greet(again)
                again.sendall(mac(greetings, b"D"))
                assert read(again) == bytes(32)
    assert caplog.text.count("another secret") == 1


def test_a_decode_server_tells_nothing_to_a_listener_that_echoes_it():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, greetings = f"127.0.0.1:{listener.getsockname()[1]}", set()
        for _ in range(2):
            with decoding(SMALL, ONE, address, kv_secret=SECRET) as decode:
                with listener.accept()[0] as connection:
                    greetings.add(greeting := read(connection, len(GREETING)))
                    connection.sendall(greeting)
                    connection.sendall(read(connection, 32))
                    assert read(connection) == b""
                with pytest.raises(HexinferError, match="differ in their secret"):
                    decode.wait_for_peers()
    assert len(greetings) == 2


@pytest.mark.parametrize(
    ("sent", "signed", "cause"),
    [
        (json.dumps(HELLO).encode(), b"{}", "changed on its way"),
        (b"\x80\x04not json", None, "not JSON"),
        (json.dumps(HELLO | {"version": 9}).encode(), None, "version 9"),
        (json.dumps(HELLO | {"side": 3}).encode(), None, "must be a JSON object"),
    ],
    ids=["changed", "binary", "version", "side"],
)
def test_a_bad_hello_is_refused_even_after_a_proof(sent, signed, cause, stores):
    with prefilling(SMALL, ONE, kv_secret=SECRET) as server, dial(server) as connection:
        greetings = greet(connection)
        signature = mac(greetings, b"D", 1, signed or sent)
        connection.sendall(
            mac(greetings, b"D") + len(sent).to_bytes(8, "little") + signature + sent
        )
        answer = read(connection)[32 + 8 :]
    assert answer[:32] == mac(greetings, b"P", 1, answer[32:])
    assert cause in json.loads(answer[32:])["refusal"] and not stores


def test_a_strangers_bytes_harm_nothing(stores, caplog):
    noise = random.Random(0).randbytes
    samples = [b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4096, GREETING[:20]]
    samples += [start + noise(n) for start in (b"", GREETING) for n in (1, 31, 32, 33, 5000)]
    with paired(SMALL, ONE, ONE, kv_secret=SECRET) as (server, decode):
        for sample in samples:
            with dial(server) as connection:
                with contextlib.suppress(OSError):  # it may have hung up already
                    connection.sendall(sample)
                    connection.shutdown(socket.SHUT_WR)
                assert read(connection)[len(GREETING) :] in (b"", bytes(32))
        check_random_bytes_arrive(SMALL, server, decode, range(16), [1], [2])
        with decoding(SMALL, ONE, server.connector.address, kv_secret=SECRET) as second:
            second.wait_for_peers()
    assert len(stores) == 2 and caplog.text.count("Refused") == 1


def test_idle_strangers_take_no_thread_and_keep_no_peer_out(monkeypatch):
    monkeypatch.setattr(gate, "_MOST_UNPROVEN", 8)
    monkeypatch.setattr(gate, "PROOF_SECONDS", 1000)
    with prefilling(SMALL, ONE, kv_secret=SECRET) as server, contextlib.ExitStack() as stack:
        threads = threading.active_count()
        idle = [stack.enter_context(dial(server)) for _ in range(20)]
        assert read(idle[11]) == b"" and threading.active_count() <= threads
        with decoding(SMALL, ONE, server.connector.address, kv_secret=SECRET) as decode:
            decode.wait_for_peers()


def test_silence_is_timed_out_on_both_sides(monkeypatch):
    for module in (gate, handshake):
        monkeypatch.setattr(module, "PROOF_SECONDS", 0.05)
    with prefilling(SMALL, ONE) as server, dial(server) as connection:
        assert read(connection) == b""
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(ConnectionError, match="timed out"),
        handshake.call(Address(*silent.getsockname()), SECRET),
    ):
        pass


def test_off_loopback_a_secret_is_needed():
    """The check calls nobody."""
    far = {"kv_peers": ["127.0.0.1", "192.0.2.1"]}
    for options in ({"kv_role": "decode"}, {"kv_role": "prefill", "kv_host": "192.0.2.2"}):
        with pytest.raises(HexinferError, match=r"192\.0\.2\.\d is not loopback.*--kv-secret"):
            check_address(EngineOptions(**options, **far))
    check_address(EngineOptions(kv_role="decode", kv_secret=SECRET, **far))
    check_address(EngineOptions(kv_role="decode", kv_peers=["localhost", "[::1]:1"]))


def test_the_secret_is_not_shown_or_compared_between_ranks(tiny_model):
    options = {"kv_role": "prefill", "kv_port": 0, "kv_secret": SECRET}
    with threaded_llm(tiny_model, 2, last={"kv_secret": None}, **options) as llm:
        assert SECRET not in repr(llm.engine.plan) + repr(EngineArgs("model", **options))

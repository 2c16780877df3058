"""One node, and a peer played by hand that gets everything wrong."""

import json
import shutil
import socket
import ssl
import time
from contextlib import contextmanager, suppress

import pytest
import torch
from safetensors.torch import load_file

import fleetlearn
from fleetlearn.protocol import frames
from fleetlearn.protocol.frames import PREFIX, Call, Layout, Letter, Whereabouts, encoded, piece_prefix
from tests.devices import Fleet, until

ENTRIES = 6 * 64 + 64 + 64 * 3 + 3


@contextmanager
def connected(device, folder):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(device.folder / "ca.pem")
    if folder:
        context.load_cert_chain(folder / "node.pem", folder / "node.key")
    with context.wrap_socket(socket.create_connection((device.host, 7420), timeout=60)) as tls:
        yield tls


def heard(tls):
    """The node's frames, until it hangs up."""
    with suppress(ssl.SSLError, ConnectionError), tls.makefile("rb") as stream:
        while prefix := stream.read(PREFIX.size):
            *_, is_piece, length = PREFIX.unpack(prefix)
            body = stream.read(length)
            if not is_piece:
                yield json.loads(body)


@contextmanager
def greeted(device, folder, **changes):
    with connected(device, folder) as tls:
        incoming = heard(tls)
        tls.sendall(encoded(frames.Hello(**next(incoming) | changes)))
        yield tls, incoming
        incoming.close()


def first(kind, incoming):
    return next(frame for frame in incoming if frame["kind"] == kind)


def letter(value, *shapes, chat=None):
    layouts = [Layout(dtype="float32", shape=shape) for shape in shapes]
    return encoded(Letter(number=0, chat=chat, partial=False, value=value, tensors=layouts))


def test_strangers_and_revoked_peers_get_nothing(fleet):
    node = fleet.add("node").give().start()
    friend, expired = fleet.add("friend").folder, fleet.add("expired", days=1e-9).folder
    foreign = Fleet("other").add("friend").folder
    until(lambda: node.get("/health"))
    with greeted(node, friend) as (_, incoming):
        first("beacon", incoming)
        before = shutil.copytree(friend, "before")
        fleetlearn.revoke(fleet.folder, ["friend"])
        assert "revoked" in first("refusal", incoming)["detail"]
    for folder in (None, foreign, expired, fleet.folder.parent / before):
        with connected(node, folder) as tls:
            assert list(heard(tls)) == []
    with socket.create_connection((node.host, 7420), timeout=60) as plain, suppress(ConnectionError):
        plain.sendall(encoded(frames.Hello(model="", method="", projection="")))
        assert b"FL" not in plain.recv(1000)
    until(lambda: node.metric("refused", "certificate") == 6, "counting them all")

    fleetlearn.enrol(fleet.folder, ["friend"])
    with greeted(node, friend) as (_, incoming):
        assert first("beacon", incoming)["plan"] == [0] * 40


def test_a_node_will_not_talk_to_a_revoked_server(fleet):
    server = fleet.add("server")
    client = fleet.add("client", {"network.peers": [server.address]})
    unaware = (server.folder / "revoked.pem").read_bytes()
    fleetlearn.revoke(fleet.folder, ["server"])
    with pytest.raises(fleetlearn.InputError, match="expired or is revoked"):
        fleetlearn.run_node(server.folder)
    (server.folder / "revoked.pem").write_bytes(unaware)
    server.start()
    until(lambda: server.get("/health"))
    client.start()
    until(lambda: client.metric("refused", "certificate"))
    assert client.metric("sent_bytes") == client.metric("peers") == 0 and "revoked" in client.output


def test_bad_messages_are_refused_and_counted_and_the_node_goes_on(fleet):
    node = fleet.add("node", {"network.patience_s": 3}).give().start()
    peer = fleet.add("peer").folder
    until(lambda: node.get("/health"))

    with greeted(node, peer, model="another") as (_, incoming):
        assert "models differ" in first("refusal", incoming)["detail"]
    for wrong, told in [
        (PREFIX.pack(b"FL", 2, False, 10), "protocols 2 and 1 differ"),
        (PREFIX.pack(b"FL", 1, False, 2**31), "cannot have"),
        (letter(["tensor", "0"], [10**6, 10**6]), "max_message_mb"),
        (PREFIX.pack(b"FL", 1, False, 4) + b"{no}", "not valid"),
        (letter(["tensor", "0"], [100]) + piece_prefix(400) + bytes(10), "nothing came"),
    ]:
        with greeted(node, peer) as (tls, incoming):
            tls.sendall(wrong)
            assert told in first("refusal", incoming)["detail"]
    with greeted(node, peer) as (tls, incoming):
        first("beacon", incoming)
        tls.sendall(letter(["tensor", "7"]))
        assert not first("receipt", incoming)["accepted"]
        tls.sendall(letter(["tensor", "0"], [100]) + piece_prefix(400))
        tls.shutdown(socket.SHUT_WR)
        counts = {"model": 1, "protocol": 1, "oversized": 2, "malformed": 2, "stalled": 1, "truncated": 1}
        until(lambda: {reason: node.metric("refused", reason) for reason in counts} == counts, "counting them all")

    with greeted(node, peer) as (tls, incoming):
        beacon = Whereabouts(time_s=time.time(), bandwidth_bps=1e6, busy=True, plan=None)
        for frame in incoming:
            if frame["kind"] == "beacon":
                tls.sendall(encoded(Call(chat=1, beacon=beacon)))
            elif frame["kind"] == "answer" and frame["beacon"]:
                break
        poison = torch.full((ENTRIES,), torch.nan).numpy().tobytes()
        tls.sendall(letter(["tensor", "0"], [ENTRIES], chat=1) + piece_prefix(len(poison)) + poison)
        tls.sendall(encoded(frames.Receipt(number=first("letter", incoming)["number"], accepted=True)))
        until(lambda: node.metric("updates_refused") == 1, "refusing the weights")
    steps = node.metric("steps")
    until(lambda: node.metric("steps") > steps and node.metric("models_published"), "more training")
    assert node.stop() == 0
    assert all(tensor.isfinite().all() for tensor in load_file(node.state / "state.safetensors").values())

"""Revocation lists, trust anchors and validity periods. Handshakes are in memory."""

import ssl
from datetime import datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest

from fleetlearn.live.authority import Authority
from fleetlearn.live.credentials import Credentials
from tests.devices import until

CRL_PATH = Path("fleet/a/revoked.pem")


class FutureDatetime(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.now(tz) + timedelta(days=2)


def create_fleet(directory):
    authority = Authority.found(Path(directory, "authority"))
    for node_id, name in enumerate("abc"):
        authority.issue(name, node_id, "vehicle", 30, Path(directory, name))
    return authority, *(Credentials(Path(directory, name)) for name in "abc")


def is_accepted(client, server):
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    for end in [client.client.wrap_bio(to_client, to_server), server.server.wrap_bio(to_server, to_client, True)] * 3:
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:
            return False
    return True


@pytest.mark.parametrize("is_appended", [False, True])
def test_older_crl_does_not_readmit_peer_even_after_restart(is_appended):
    authority, local, revoked, valid = create_fleet("fleet")
    old_crl = CRL_PATH.read_bytes()
    authority.revoke({revoked.own.serial})
    CRL_PATH.write_bytes(old_crl * is_appended + Path("fleet/authority/revoked.pem").read_bytes())
    local.refresh()
    CRL_PATH.write_bytes(old_crl)
    local.refresh()
    for credentials in (local, Credentials(CRL_PATH.parent)):
        assert not credentials.trusts(revoked.own) and not is_accepted(revoked, credentials)
        assert credentials.trusts(valid.own) and is_accepted(valid, credentials)


def test_crls_from_authority_and_its_restored_backup_both_apply():
    authority, local, *peers = create_fleet("fleet")
    for issuer, peer in zip((authority, Authority(Path("fleet/authority"))), peers, strict=True):
        issuer.revoke({peer.own.serial})
        issuer.hand_out(CRL_PATH.parent)
        local.refresh()
    restarted = Credentials(CRL_PATH.parent)
    assert not any(credentials.trusts(peer.own) for credentials in (local, restarted) for peer in peers)


@pytest.mark.parametrize("file_name", ["revoked.pem", "ca.pem"])
def test_appended_certificate_is_not_trust_anchor(file_name):
    _, local, valid, _ = create_fleet("fleet")
    _, foreign, *_ = create_fleet("other")
    for name in ("ca.pem", "revoked.pem"):
        foreign.client.load_verify_locations(f"fleet/authority/{name}")
        with Path("fleet/a", file_name).open("ab") as file:
            file.write(Path("other/authority", name).read_bytes())
    local.refresh()
    for credentials in (local, Credentials(Path("fleet/a"))):
        assert not is_accepted(foreign, credentials) and is_accepted(valid, credentials)


def test_certificate_becomes_valid_when_clock_is_set():
    with mock.patch("fleetlearn.live.authority.datetime", FutureDatetime):
        _, local, *_ = create_fleet("fleet")
    assert not local.trusts(local.own) and "set the clock" in local.get_error()
    with mock.patch("time.time", FutureDatetime.now().timestamp):
        assert local.trusts(local.own) and local.get_error() is None


def test_health_reports_clock_behind_local_or_peer_certificate(fleet):
    server = fleet.add("server")
    with mock.patch("fleetlearn.live.authority.datetime", FutureDatetime):
        client = fleet.add("client", {"network.peers": [server.address]})
    server.start()
    assert until(server.get_health) == (200, "ok\n")
    client.start()
    for device in (client, server):
        until(lambda device=device: device.get_health()[0] == 503)
        assert "set the clock" in device.get_health()[1]

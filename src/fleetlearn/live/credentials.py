"""Who a node is and whom it trusts, from the files that `enrol` gave it."""

import logging
import ssl
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

from fleetlearn.errors import InputError
from fleetlearn.live.revocations import Revocations, parse_crls

KEY, CERTIFICATE, AUTHORITY, REVOKED = _FILES = "node.key", "node.pem", "ca.pem", "revoked.pem"
VEHICLE, ROADSIDE, CLOUD = ROLES = "vehicle", "roadside", "cloud"
CLOUD_NUMBER = 1_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Identity:
    """The authority signs all of it, so no node can pass as another, or a vehicle as a roadside unit."""

    name: str
    number: int
    role: str
    serial: int
    valid_from_s: float
    expires_s: float

    @classmethod
    def of(cls, certificate: x509.Certificate) -> Identity:
        oids = NameOID.COMMON_NAME, NameOID.SERIAL_NUMBER, NameOID.ORGANIZATIONAL_UNIT_NAME
        name, number, role = (str(certificate.subject.get_attributes_for_oid(oid)[0].value) for oid in oids)
        validity = certificate.not_valid_before_utc.timestamp(), certificate.not_valid_after_utc.timestamp()
        return cls(name, int(number), role, certificate.serial_number, *validity)


class Credentials:
    def __init__(self, folder: Path, state_directory: Path | None = None) -> None:
        """Revocations are stored in `state_directory`, which defaults to `folder`."""
        self._folder, self._revocations = folder, Revocations(state_directory or folder)
        self._stamps = self._stamp()
        self._load()
        if self._is_expired_or_revoked(self.own):
            raise InputError(f"{folder / CERTIFICATE} has expired or is revoked. Run `fleetlearn enrol` for it again.")
        self._revocations.save_crls()

    def trusts(self, peer: Identity) -> bool:
        """For a peer that passed the handshake, perhaps long ago."""
        return time.time() >= self._get_start_s(peer) and not self._is_expired_or_revoked(peer)

    def get_error(self) -> str | None:
        """Return why the node's own certificate is invalid now, or None if it is valid."""
        if self._is_expired_or_revoked(self.own):
            return "the node's certificate has expired or is revoked"
        if (now_s := time.time()) < (start_s := self._get_start_s(self.own)):
            now, start = (f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%d %H:%M} UTC" for time_s in (now_s, start_s))
            return f"the system clock reads {now}, but the certificate is not valid before {start}; set the clock"
        return None

    def refresh(self) -> None:
        """Take up files that have changed. While those cannot be used, the earlier ones stay in force."""
        if (stamps := self._stamp()) != self._stamps:
            self._stamps = stamps
            try:
                self._load()
                log.info("Read the certificates again: %d are revoked.", len(self._revocations.serials))
            except InputError as error:
                log.warning("%s", error)
        self._revocations.save_crls()

    def _get_start_s(self, identity: Identity) -> float:
        return max(identity.valid_from_s, self._authority_valid_from_s)

    def _is_expired_or_revoked(self, identity: Identity) -> bool:
        return identity.serial in self._revocations.serials or time.time() >= identity.expires_s

    def _stamp(self) -> list[tuple[int, int] | None]:
        paths = (self._folder / name for name in _FILES)
        return [(path.stat().st_ctime_ns, path.stat().st_size) if path.exists() else None for path in paths]

    def _load(self) -> None:
        key, certificate, authority, revoked = (self._folder / name for name in _FILES)
        remedy = "Copy the whole folder that `fleetlearn enrol` made for this node."
        try:
            if key.stat().st_mode & 0o077:
                raise InputError(f"{key} is open to other users. Run: chmod 600 {key}")
            issuer, own = (x509.load_pem_x509_certificate(path.read_bytes()) for path in (authority, certificate))
            crls = parse_crls(revoked.read_bytes(), issuer)
            if own.issuer != issuer.subject or not crls:
                raise InputError(f"{self._folder}: {CERTIFICATE} or {REVOKED} is another fleet's or damaged. {remedy}")
            self._revocations.add_crls(crls, issuer)
            contexts = [ssl.SSLContext(side) for side in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)]
            for context in contexts:
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.check_hostname = False  # addresses change; any of the fleet's nodes is welcome at any
                context.verify_mode = ssl.CERT_REQUIRED
                context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF | ssl.VERIFY_X509_STRICT
                context.load_cert_chain(certificate, key, password="")
                context.load_verify_locations(cadata=issuer.public_bytes(Encoding.DER))
                self._revocations.configure_context(context)
            contexts[0].num_tickets = 0  # a resumed session would skip the check of the certificate
            self.own = Identity.of(own)
        except (OSError, ValueError, IndexError) as error:
            raise InputError(f"{self._folder}: the node's certificates cannot be read ({error}). {remedy}") from error
        self.server, self.client = contexts
        self._authority_valid_from_s = issuer.not_valid_before_utc.timestamp()

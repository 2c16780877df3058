"""A fleet's certificate authority: its key, the certificates that it has issued, and the list of those revoked."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fleetlearn.errors import InputError
from fleetlearn.files import write_whole
from fleetlearn.live.credentials import AUTHORITY, CERTIFICATE, KEY, REVOKED, Identity

_OWN_KEY = "ca.key"
_LIFE = timedelta(days=30 * 365)
_BACKDATED = timedelta(days=1)  # for clocks that run behind
_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            key = serialization.load_pem_private_key((folder / _OWN_KEY).read_bytes(), None)
            self._certificate = x509.load_pem_x509_certificate((folder / AUTHORITY).read_bytes())
            self._revoked = list(x509.load_pem_x509_crl((folder / REVOKED).read_bytes()))
        except (OSError, ValueError) as error:
            raise InputError(
                f"{folder} is not a fleet's authority ({error}). Give the folder that enrol made."
            ) from error
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key = key

    @classmethod
    def found(cls, folder: Path) -> Authority:
        folder.mkdir(mode=0o700, parents=True)
        key, name = _new_key(folder / _OWN_KEY), f"fleetlearn fleet {os.urandom(8).hex()}"
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        certificate = _draft(subject, subject, key, _LIFE, is_authority=True).sign(key, hashes.SHA256())
        write_whole(folder / AUTHORITY, certificate.public_bytes(_PEM))
        write_whole(folder / REVOKED, _revocation_list(certificate, key, []))
        return cls(folder)

    def issued(self) -> list[Identity]:
        return [Identity.of(x509.load_pem_x509_certificate(p.read_bytes())) for p in self._folder.glob("issued-*.pem")]

    def issue(self, name: str, number: int, role: str, days: float, folder: Path) -> None:
        """Write a new key, its certificate, and what the node checks its peers' against."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        fields = {NameOID.COMMON_NAME: name, NameOID.SERIAL_NUMBER: str(number), NameOID.ORGANIZATIONAL_UNIT_NAME: role}
        subject = x509.Name([x509.NameAttribute(*field) for field in fields.items()])
        certificate = (
            _draft(subject, self._certificate.subject, _new_key(folder / KEY), timedelta(days), is_authority=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
            .add_extension(
                x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]), False
            )
            .sign(self._key, hashes.SHA256())
        )
        for path in (self._folder / f"issued-{certificate.serial_number:x}.pem", folder / CERTIFICATE):
            write_whole(path, certificate.public_bytes(_PEM))
        self.hand_out(folder)

    def revoke(self, serials: set[int]) -> None:
        for serial in serials - {entry.serial_number for entry in self._revoked}:
            self._revoked.append(x509.RevokedCertificateBuilder(serial, datetime.now(UTC) - _BACKDATED).build())
        write_whole(self._folder / REVOKED, _revocation_list(self._certificate, self._key, self._revoked))

    def hand_out(self, folder: Path) -> None:
        for name in (AUTHORITY, REVOKED):
            write_whole(folder / name, (self._folder / name).read_bytes())


def _new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    write_whole(path, key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return key


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, life: timedelta, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, is_authority, False, False)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _BACKDATED)
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _revocation_list(
    authority: x509.Certificate, key: ec.EllipticCurvePrivateKey, revoked: list[x509.RevokedCertificate]
) -> bytes:
    # OpenSSL refuses every peer once the list is out of date, and a vehicle may go long without a new one.
    dates = authority.not_valid_before_utc.replace(tzinfo=None), authority.not_valid_after_utc.replace(tzinfo=None)
    return (
        x509.CertificateRevocationListBuilder(authority.subject, *dates, revoked_certificates=revoked)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), False)
        .add_extension(x509.CRLNumber(len(revoked)), False)
        .sign(key, hashes.SHA256())
        .public_bytes(_PEM)
    )

"""The certificate revocation lists (CRLs) that a node has seen. A revocation is permanent."""

import logging
import re
import ssl
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fleetlearn.files import write_whole

HISTORY = "revocations.pem"
_CRL_BLOCK = re.compile(rb"-----BEGIN X509 CRL-----[^-]+-----END X509 CRL-----")

log = logging.getLogger(__name__)


def parse_crls(content: bytes, authority: x509.Certificate) -> list[x509.CertificateRevocationList]:
    """Return the CRLs in PEM `content` that `authority` signed. Every other block is ignored."""
    crls = []
    for block in _CRL_BLOCK.findall(content):
        with suppress(ValueError):
            crl = x509.load_pem_x509_crl(block)
            if crl.is_signature_valid(authority.public_key()):  # type: ignore[arg-type]
                crls.append(crl)
    return crls


class Revocations:
    """The union of all CRLs, which is stored in `state_directory` so that it survives a restart."""

    def __init__(self, state_directory: Path) -> None:
        self.serials: set[int] = set()
        self._path = state_directory / HISTORY
        self._crls: list[x509.CertificateRevocationList] = []
        """Longest first. Each revokes a serial that those before it do not."""
        self._saved_content = self._failed_content = b""

    def add_crls(self, crls: list[x509.CertificateRevocationList], authority: x509.Certificate) -> None:
        """Merge `crls`, which must not be empty, with the earlier CRLs of `authority`."""
        with suppress(FileNotFoundError, NotADirectoryError):
            self._saved_content = self._path.read_bytes()
        earlier = parse_crls(self._saved_content + self._serialise_crls(), authority)
        self._crls, serials = [], set[int]()
        for crl in sorted([*crls, *earlier], key=len, reverse=True):
            if (new_serials := {entry.serial_number for entry in crl} - serials) or not self._crls:
                self._crls.append(crl)
                serials |= new_serials
        self.serials |= serials
        if missing_count := len(serials - {entry.serial_number for crl in crls for entry in crl}):
            log.warning("revoked.pem is out of date: it omits %d certificates, which stay revoked.", missing_count)

    def configure_context(self, context: ssl.SSLContext) -> None:
        """Load the longest CRL. `ssl` reads CRLs only from files, and trusts any certificate in such a file."""
        with NamedTemporaryFile() as file:
            file.write(self._crls[0].public_bytes(Encoding.PEM))
            file.flush()
            context.load_verify_locations(file.name)

    def save_crls(self) -> None:
        """Write the CRLs if they have changed. After an `OSError`, the next call tries again."""
        if self.serials and (content := self._serialise_crls()) != self._saved_content:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self._path, content)
                self._saved_content = content
            except OSError as error:
                if content != self._failed_content:
                    log.warning("Cannot write %s: %s", self._path, error)
                self._failed_content = content

    def _serialise_crls(self) -> bytes:
        return b"".join(crl.public_bytes(Encoding.PEM) for crl in self._crls)

"""A serving certificate with the CA that signed it: issuing one, and keeping one in a Secret's data."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from cryptography import exceptions, x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hardpoint.webhook.tls import server_context

LIFETIME = timedelta(days=365)
_CLOCK_SKEW = timedelta(hours=1)
_SECRET_KEYS = ("ca.crt", "tls.crt", "tls.key")
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, repr=False)
class Identity:
    """Each part is PEM. The CA's key is discarded, so a stolen Secret can certify nothing else."""

    ca: bytes
    certificate: bytes
    key: bytes

    @classmethod
    def issue(cls, host: str, now: datetime) -> Self:
        ca_key = ec.generate_private_key(ec.SECP256R1())
        key = ec.generate_private_key(ec.SECP256R1())
        # Two CAs are trusted during a rotation, and OpenSSL tells them apart by name.
        ca_name = f"hardpoint webhook CA {x509.random_serial_number() % 2**32:08x}"

        def sign(name: str, subject_key: ec.EllipticCurvePrivateKey, purpose: x509.ExtensionType) -> bytes:
            is_ca = subject_key is ca_key
            return (
                x509.CertificateBuilder()
                .subject_name(_name(name))
                .issuer_name(_name(ca_name))
                .public_key(subject_key.public_key())
                .serial_number(x509.random_serial_number())
                .not_valid_before(now - _CLOCK_SKEW)
                .not_valid_after(now + LIFETIME)
                .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
                .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
                .add_extension(x509.SubjectKeyIdentifier.from_public_key(subject_key.public_key()), False)
                .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), False)
                .add_extension(purpose, critical=is_ca)
                .sign(ca_key, hashes.SHA256())
                .public_bytes(_PEM)
            )

        return cls(
            ca=sign(ca_name, ca_key, _SIGNS_CERTIFICATES),
            certificate=sign("hardpoint webhook", key, x509.SubjectAlternativeName([x509.DNSName(host)])),
            key=key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        )

    @classmethod
    def from_secret(cls, data: Mapping[str, str], prefix: str = "") -> Self:
        """This takes whatever is there, for `is_valid` to judge."""
        return cls(*(base64.b64decode(data.get(prefix + key) or "") for key in _SECRET_KEYS))

    def to_secret(self, prefix: str = "") -> dict[str, str | None]:
        """The data for a merge patch, in which None removes a key."""
        values = (base64.b64encode(pem).decode() or None for pem in (self.ca, self.certificate, self.key))
        return {prefix + key: value for key, value in zip(_SECRET_KEYS, values, strict=True)}

    def is_valid(self, host: str, now: datetime) -> bool:
        """Would a client that trusts the CA accept it for this host?"""
        try:
            ca, certificate = map(x509.load_pem_x509_certificate, (self.ca, self.certificate))
            certificate.verify_directly_issued_by(ca)
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            server_context(self.certificate, self.key)
        except (ValueError, TypeError, x509.ExtensionNotFound, exceptions.InvalidSignature):
            return False
        # The start is not checked: replicas whose clocks disagree would replace each other's for ever.
        expires = min(ca.not_valid_after_utc, certificate.not_valid_after_utc)
        return host in names.get_values_for_type(x509.DNSName) and now < expires

    @property
    def renewal(self) -> datetime:
        """The time at which a third of its life is left."""
        certificate = x509.load_pem_x509_certificate(self.certificate)
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        return end - (end - start) / 3


NO_IDENTITY = Identity(b"", b"", b"")

_SIGNS_CERTIFICATES = x509.KeyUsage(
    key_cert_sign=True,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])

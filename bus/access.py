"""Who connects to NATS, and over what: credentials and TLS. No error from here quotes a secret."""

import base64
import re
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.textfiles import decode_text

_MAX_CREDENTIALS_BYTES = 1024 * 1024
_JWT = re.compile(r"^\s*(eyJ[\w-]+\.[\w-]+\.[\w-]+)\s*$", re.MULTILINE)
_SEED = re.compile(r"\bSU[A-Z2-7]{56}\b")


class Access(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    user: str = ""
    password: str = ""
    token: str = ""
    # The paths of files: a `.creds` file or an NKey seed, then PEM files.
    credentials: str = ""
    tls_ca: str = ""
    tls_cert: str = ""
    tls_key: str = ""

    def __repr__(self) -> str:
        return f"Access({', '.join(name for name in self.__struct_fields__ if getattr(self, name))})"

    def nats_options(self, prefix: str = "") -> dict[str, Any]:
        """Options for nats-py's `connect`. Errors put `prefix` before the name of the field at fault."""
        ways = [prefix + name for name in ("user", "token", "credentials") if getattr(self, name)]
        if len(ways) > 1:
            raise bad_request(f"{' and '.join(ways)} are different ways to sign in; give one")
        if bool(self.user) != bool(self.password):
            raise bad_request(f"{prefix}user and {prefix}password go together; one of them is missing")
        if self.tls_key and not self.tls_cert:
            raise bad_request(f"{prefix}tls_key needs {prefix}tls_cert")
        options: dict[str, Any] = {name: getattr(self, name) for name in ("user", "password", "token")}
        if self.credentials:
            options |= _CredentialsFile(Path(self.credentials), f"{prefix}credentials").nats_options()
        if self.tls_ca or self.tls_cert:
            options["tls"] = self._tls(prefix)
        return {name: value for name, value in options.items() if value}

    def _tls(self, prefix: str) -> ssl.SSLContext:
        def no_prompt() -> str:
            raise bad_request(f"{prefix}tls_key is encrypted; give a key without a passphrase")

        at_fault = f"{prefix}tls_ca"
        try:
            context = ssl.create_default_context(cafile=self.tls_ca or None)
            at_fault = f"{prefix}tls_cert and {prefix}tls_key"
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key or None, no_prompt)
        except OSError as error:
            raise bad_request(f"cannot load {at_fault} (paths of PEM files): {error.strerror}") from None
        return context


class _CredentialsFile:
    """Read again at each reconnection, so that a renewed file takes effect.

    nats-py's own reader spins for ever on a file without a JWT, and fails on Windows line endings.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._read()

    def nats_options(self) -> dict[str, Any]:
        if not self._jwt:
            return {"nkeys_seed_str": self._seed}
        return {"signature_cb": self._sign, "user_jwt_cb": lambda: self._jwt}

    def _sign(self, nonce: str) -> bytes:
        with suppress(KeeplineError):
            self._read()
        return base64.b64encode(self._key.sign(nonce.encode()))

    def _read(self) -> None:
        import nkeys

        try:
            with self._path.open("rb") as file:
                content = decode_text(file.read(_MAX_CREDENTIALS_BYTES), remedy=f"save the {self._name} file as UTF-8")
        except OSError as error:
            # Not the path: it may be the file's content, given by mistake.
            raise bad_request(f"cannot read the file that {self._name} names: {error.strerror}") from None
        jwt, seed = _JWT.search(content), _SEED.search(content)
        if not seed:
            raise bad_request(f"{self._name}: {self._path} holds no user's NKey seed")
        self._key = nkeys.from_seed(bytearray(seed[0].encode()))
        self._jwt, self._seed = jwt[1].encode() if jwt else b"", seed[0]


def servers_of(url: str) -> list[str]:
    """The servers in a comma-separated list of URLs."""
    servers = _split(url)
    for server in servers:
        try:
            parts = urlsplit(server if "://" in server else f"nats://{server}")
            usable = parts.hostname and parts.port != 0 and parts.path in ("", "/") and "@" not in parts.fragment
            usable = usable and parts.scheme in ("nats", "tls") and not parts.query
        except ValueError:
            usable = False
        if not usable:
            hint = "; percent-encode the password" if "@" in url else ""
            raise bad_request(f"the url {without_secrets(url)!r} must be nats://HOST:PORT or tls://HOST:PORT{hint}")
    return servers


def without_secrets(url: str) -> str:
    return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", server, flags=re.DOTALL) for server in _split(url))


def _split(url: str) -> list[str]:
    # A password may hold a comma.
    return [server.strip() for server in re.split(r",(?=\s*\w+://)" if "@" in url else ",", url)]

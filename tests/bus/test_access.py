"""Each way to sign in, and TLS, through the workers, the client and the CLI."""

import base64
import datetime
import ipaddress
import json
import os
import traceback

import nkeys
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from keepline.bus.access import servers_of, without_secrets
from keepline.client import BlockingClient, KeeplineError
from support.deployment import CORE, keepline, site, until, user

pytestmark = pytest.mark.slow

SECRET = "hunter2-very-secret"


def certificate(folder, name, issuer=None, passphrase=None):
    """Writes NAME.pem and NAME.key. Without an issuer, it is an authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer_name, issuer_key = issuer or (subject, key)
    day = datetime.timedelta(days=1)
    built = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    built = built.add_extension(x509.BasicConstraints(not issuer, None), True)
    built = built.add_extension(x509.KeyUsage(True, *[False] * 4, not issuer, *[False] * 3), True)
    built = built.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    built = built.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False)
    built = built.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
    pem = serialization.Encoding.PEM
    lock = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    (folder / f"{name}.pem").write_bytes(built.sign(issuer_key, hashes.SHA256()).public_bytes(pem))
    (folder / f"{name}.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
    return subject, key


def mutual_tls(folder):
    authority = certificate(folder, "ca")
    certificate(folder, "server", authority)
    certificate(folder, "client", authority)
    files = f'cert_file: "{folder}/server.pem", key_file: "{folder}/server.key", ca_file: "{folder}/ca.pem"'
    options = {"tls_ca": folder / "ca.pem", "tls_cert": folder / "client.pem", "tls_key": folder / "client.key"}
    return f"tls {{ {files}, verify: true, timeout: 30 }}\n", options


def nkey(prefix):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))


def jwt(issuer, subject, claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": {**claims, "version": 2}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def with_credentials(folder):
    operator, person = nkey(nkeys.PREFIX_BYTE_OPERATOR), nkey(nkeys.PREFIX_BYTE_USER)
    system, account = nkey(nkeys.PREFIX_BYTE_ACCOUNT), nkey(nkeys.PREFIX_BYTE_ACCOUNT)
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = {**unlimited, **dict.fromkeys(["conn", "mem_storage", "disk_storage", "streams", "consumer"], -1)}
    preloaded = {
        system.public_key.decode(): jwt(operator, system, {"type": "account"}),
        account.public_key.decode(): jwt(operator, account, {"type": "account", "limits": limits}),
    }
    (folder / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{jwt(account, person, {'type': 'user', **unlimited})}\n"
        f"------END NATS USER JWT------\n\n-----BEGIN USER NKEY SEED-----\n{person.seed.decode()}\n"
        "------END USER NKEY SEED------\n"
    )
    config = f'operator: "{jwt(operator, operator, {"type": "operator"})}"\nresolver: MEMORY\n'
    config += f"system_account: {system.public_key.decode()}\nresolver_preload: {json.dumps(preloaded)}\n"
    return config, {"credentials": folder / "user.creds"}


def with_seed(folder):
    person = nkey(nkeys.PREFIX_BYTE_USER)
    (folder / "user.nk").write_bytes(person.seed + b"\n")
    return f"authorization {{ users: [{{nkey: {person.public_key.decode()}}}] }}", {"credentials": folder / "user.nk"}


def with_password(folder):
    return f'authorization {{ user: me, password: "{SECRET}" }}', {"user": "me", "password": SECRET}


def with_token(folder):
    return f'authorization {{ token: "{SECRET}" }}', {"token": SECRET}


def with_tls_and_token(folder):
    (tls, certificates), (authorization, token) = mutual_tls(folder), with_token(folder)
    return tls + authorization, {**certificates, **token}


def refusal(url, **options):
    with pytest.raises(KeeplineError) as caught:
        BlockingClient.connect(url, **options).close()
    assert SECRET not in "".join(traceback.format_exception(caught.value, limit=0))
    return str(caught.value)


@pytest.mark.parametrize("way", [with_credentials, with_tls_and_token])
def test_workers_client_and_cli_sign_in_and_come_back_after_a_restart(tmp_path, way):
    config, options = way(tmp_path)
    variables = {f"KEEPLINE_NATS_{name.upper()}": str(value) for name, value in options.items()}
    with site(tmp_path, config) as running:
        running.start_workers(*CORE, **variables, KEEPLINE_LOG_LEVEL="debug")
        with BlockingClient.connect(running.url, retry_for=120, **options) as client:
            session = client.session("agent", "s")
            session.publish(user("before"))
            running.start_server()
            session.publish(user("after"))
            assert session.state().head == "2"
        assert keepline("expand", "agent", "s", "2", "--url", running.url, **variables).stdout == "after"
        assert "forbidden" in refusal(running.url)
    assert SECRET not in "".join(map(running.log, CORE))


@pytest.mark.parametrize("way", [with_password, with_token, with_seed, with_credentials])
def test_the_right_secret_gets_in_and_a_wrong_one_is_refused(tmp_path, way):
    config, options = way(tmp_path)
    (tmp_path / "other").mkdir()
    wrong = {
        name: f"{value}x" if isinstance(value, str) else way(tmp_path / "other")[1][name]
        for name, value in options.items()
    }
    with site(tmp_path, config) as running:
        BlockingClient.connect(running.url, **options).close()
        assert "forbidden" in refusal(running.url, **wrong)


def test_a_worker_with_a_wrong_password_says_so_and_ends(tmp_path):
    with site(tmp_path, with_password(tmp_path)[0]) as running:
        BlockingClient.connect(running.url.replace("//", f"//me:{SECRET}@")).close()
        ended = keepline("worker", "classifier", KEEPLINE_URL=running.url.replace("//", f"//you:{SECRET}@"))
    assert ended.returncode == 1
    assert "Authorization Violation" in json.loads(ended.stderr.splitlines()[-1])["message"]
    assert SECRET not in ended.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_credentials_file_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    config, options = with_credentials(tmp_path)
    file = options["credentials"]
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    with site(tmp_path, config) as running, BlockingClient.connect(running.url, **options) as client:
        assert client._client._transport.connection.is_connected


def test_a_renewed_credentials_file_is_used_at_the_next_connection(tmp_path):
    config, options = with_credentials(tmp_path)
    with site(tmp_path, config) as running, BlockingClient.connect(running.url, **options) as client:
        running.configure(with_credentials(tmp_path)[0])
        running.start_server()
        until(lambda: client._client._transport.connection.stats["reconnects"])


def test_tls_failures_name_their_cause(tmp_path):
    config, options = mutual_tls(tmp_path)
    certificate(tmp_path, "stranger")
    certificate(tmp_path, "locked", passphrase=SECRET.encode())
    with site(tmp_path, config) as running:
        assert "certificate is not trusted" in refusal(running.url, **{**options, "tls_ca": tmp_path / "stranger.pem"})
        assert "tls_cert" in refusal(running.url, tls_ca=options["tls_ca"])
        assert "encrypted" in refusal(running.url, tls_cert=tmp_path / "locked.pem", tls_key=tmp_path / "locked.key")
        assert "cannot load tls_ca" in refusal(running.url, tls_ca=tmp_path / "missing.pem")


def test_tls_never_falls_back_to_plain_text(tmp_path):
    with site(tmp_path) as running:
        assert "does not offer" in refusal(running.url.replace("nats:", "tls:"), token=SECRET)
        assert "does not offer" in refusal(running.url, **mutual_tls(tmp_path)[1])


def test_bad_options_are_refused_before_connecting(tmp_path):
    (tmp_path / "empty.creds").write_text(f"no seed here, {SECRET}")
    with site(tmp_path) as running:
        assert "holds no" in refusal(running.url, credentials=tmp_path / "empty.creds")
        assert "cannot read" in refusal(running.url, credentials=SECRET)
        assert "go together" in refusal(running.url, password=SECRET)
        assert "give one" in refusal(running.url, user="me", password=SECRET, token=SECRET)


@pytest.mark.parametrize(
    "password", [SECRET, f"a,{SECRET}", f"{SECRET}/a", f"1/{SECRET}", f"{SECRET}#a", f"a@{SECRET}"]
)
def test_no_password_survives_in_a_url(password):
    url = f"nats://me:{password}@127.0.0.1:1,nats://{password}@127.0.0.1:2"
    assert without_secrets(url) == "nats://127.0.0.1:1,nats://127.0.0.1:2"
    if "/" in password or "#" in password:
        with pytest.raises(KeeplineError, match="percent-encode") as caught:
            servers_of(url)
        assert SECRET not in str(caught.value)
    else:
        assert len(servers_of(url)) == 2

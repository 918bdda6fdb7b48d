"""An HTTP proxy, a SOCKS5 proxy and a provider with TLS, all on loopback. Each notes in `seen` what it was asked."""

import select
import socket
import ssl
from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.provider_stand_in import running

ANSWER = b'{"choices": [{"message": {"content": "Hello."}}]}'
# What `openssl x509 -hash` gives for CN=localhost. A folder of certificates is searched by that name.
_HASHED_NAME = "ce275665.0"


def listening(handler, *, host="127.0.0.1", tls=None):
    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    server = Server((host, 0), handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.seen, server.port = [], server.server_address[1]
    return running(server)


def certify_localhost(folder):
    """A server's TLS context, and the file of its self-signed certificate."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    certificate, private, pem = folder / _HASHED_NAME, folder / "key", serialization.Encoding.PEM
    certificate.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    private.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, private)
    return context, certificate


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append(self.path)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(ANSWER)))
        self.end_headers()
        self.wfile.write(ANSWER)

    def log_message(self, *_):
        pass


class HttpProxy(StreamRequestHandler):
    # Unbuffered, so that what follows the head is still in the socket for the relay.
    rbufsize = 0

    def handle(self):
        head = list(iter(lambda: self.rfile.readline().strip(), b""))
        method, address, _ = head[0].decode().split()
        url = urlsplit(f"//{address}" if method == "CONNECT" else address)
        login = b"".join(b64decode(line.split()[-1]) for line in head if line.lower().startswith(b"proxy-auth"))
        self.server.seen.append((url.hostname, login.decode()))
        if method == "CONNECT":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        _relay(self.connection, url.port, b"" if method == "CONNECT" else b"\r\n".join([*head, b"", b""]))


class SocksProxy(StreamRequestHandler):
    def handle(self):
        read, write, login = self.rfile.read, self.wfile.write, ""
        method = read(read(2)[1])[:1]
        write(b"\5" + method)
        if method == b"\2":
            login = (read(read(2)[1]) + b":" + read(read(1)[0])).decode()
            write(b"\1\0")
        is_name = read(4)[3] == 3
        self.server.seen.append((read(read(1)[0]).decode() if is_name else socket.inet_ntoa(read(4)), login))
        port = int.from_bytes(read(2))
        write(b"\5\0\0\1" + bytes(6))
        _relay(self.connection, port)


class NoProxy(StreamRequestHandler):
    """Some other server on the port that a variable names."""

    def handle(self):
        self.connection.recv(65_536)
        self.wfile.write(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")


def _relay(client, port, first=b""):
    """To loopback, whichever host was asked for."""
    with socket.create_connection(("127.0.0.1", port)) as server, suppress(ConnectionError):
        server.sendall(first)
        while True:
            source = select.select([client, server], [], [])[0][0]
            if not (data := source.recv(65_536)):
                return
            (server if source is client else client).sendall(data)

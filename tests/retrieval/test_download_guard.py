"""The guard, against servers started here. Other addresses are classed, never connected to."""

import datetime
import socket
import ssl
from urllib.request import Request

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from domainbridge.core.settings.pool import DownloadSettings
from domainbridge.retrieval.download_guard import (
    Failure,
    GuardedOpener,
    is_allowed,
    is_public,
    opts_out,
)
from tests.index.making import picture
from tests.retrieval.servers import serving

PRIVATE = """127.0.0.1 127.8.9.1 0.0.0.0 10.1.2.3 172.31.0.1 192.168.0.1 169.254.169.254 100.64.0.1
100.100.100.200 192.0.0.192 168.63.129.16 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 ::1 ::
fe80::1%eth0 fd00:ec2::254 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a9fe:a9fe
64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1"""
PUBLIC = "8.8.8.8 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"


def get(url, *allow_hosts, **limits):
    limits = DownloadSettings(allow_hosts=allow_hosts, **limits)
    try:
        return GuardedOpener(limits).open(Request(url)).read()
    except Failure as failure:
        return str(failure)


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def lookups(monkeypatch):
    """Every name resolves to loopback, without DNS. Lists the names that were asked for."""
    names = []

    def resolve(host, port, *_, **__):
        names.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return names


def test_addresses_are_classed():
    assert [
        address for address in (*PRIVATE.split(), *PUBLIC.split()) if is_public(address)
    ] == PUBLIC.split()


def test_an_allowed_host_is_matched_whole():
    allowed = ["Images.example", "other.example:8080", "[::1]:81"]
    assert is_allowed("images.example", 1, allowed) and is_allowed("::1", 81, allowed)
    assert is_allowed("other.example", 8080, allowed)
    assert not is_allowed("other.example", 80, allowed)
    assert not is_allowed("x.images.example", 80, allowed)


def test_a_private_server_is_not_contacted_by_address_or_by_name(server, lookups):
    for host in (server.host, f"images.example:{server.server_port}"):
        assert get(f"http://{host}/image/1") == "private address"
    assert (
        get(f"http://images.example@{server.host}/image/1", "images.example") == "private address"
    )
    assert server.requests == []


def test_a_name_is_resolved_once(server, lookups):
    url = f"http://images.example:{server.server_port}/image/1"
    assert get(url, "images.example") == picture(1)
    assert lookups.count("images.example") == 1


def test_every_redirect_is_checked(server, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(1))
    with serving() as other:
        url = f"{server.url}/redirect/{other.url}/image/1"
        assert (get(url, server.host), other.requests) == ("private address", [])
        assert get(url, server.host, other.host) == picture(1)
    local = (tmp_path / "a.png").as_uri()
    assert get(local) == get(f"{server.url}/redirect/{local}", server.host) == "bad URL"


def test_a_proxy_is_not_used(server, monkeypatch):
    with serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert (get(f"{server.url}/image/1", server.host), proxy.requests) == (picture(1), [])


@pytest.mark.parametrize(
    ("path", "outcome"),
    [
        ("image/1 é.png", picture(1)),
        ("loop/", "too many redirects"),
        ("negative/", "too large"),
        ("robots/noai, max-snippet:0", "opted out"),
        ("endless/", "too large"),
        ("sized/600", "too large"),
        ("cut/", "no connection"),
        ("status/410", "not found"),
        ("status/403", "access denied"),
        ("status/429", "server error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "image",
)
def test_outcomes(server, path, outcome):
    assert get(f"{server.url}/{path}", server.host, max_mb=0.01) == outcome


def test_only_a_redirect_to_a_placeholders_name_is_one(server):
    names = ["removed.png", "photo_unavailable.png", "x-no-image.gif"]
    names += ["piano_image.jpg", "background-removed.png"]
    outcomes = [get(f"{server.url}/moved/{name.encode().hex()}", server.host) for name in names]
    assert outcomes == ["placeholder"] * 3 + [picture(0)] * 2


def test_robots_tags_are_read_directive_by_directive():
    refusing = ["NoAI", "max-snippet:-1, noindex", "otherbot: all, domainbridge: nofollow, noai"]
    refusing += ["unavailable_after: Wed, 03 Dec 2025 13:09:53 GMT, noimageai"]
    allowing = ["all", "max-image-preview:none", "otherbot: nofollow, noindex"]
    assert [tag for tag in refusing + allowing if opts_out([tag])] == refusing
    assert opts_out(["otherbot: all", "noai"])


@pytest.mark.parametrize("where", ["headers", "body"])
def test_a_server_that_drips_is_cut_off(server, where):
    assert get(f"{server.url}/drip/{where}", server.host, timeout=0.3) == "timeout"


def test_https_checks_the_certificate_against_the_name(tmp_path, lookups, monkeypatch):
    key, pem = ec.generate_private_key(ec.SECP256R1()), tmp_path / "own.pem"
    name, now = x509.Name.from_rfc4514_string("CN=test"), datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.DNSName("images.example")])
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    form = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.NoEncryption(),
    )
    pem.write_bytes(certificate.public_bytes(form[0]) + key.private_bytes(*form))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    with serving(tls) as server:
        hosts = ("images.example", "other.example")
        outcomes = [get(f"https://{host}:{server.server_port}/image/1", host) for host in hosts]
    assert outcomes == [picture(1), "bad certificate"]

"""Open strangers' URLs safely: http(s) to public addresses only, within a size and a deadline.

Each connection goes to the very address that was checked, so neither a redirect nor a DNS answer
that changes can reach a private one. Proxy variables are ignored: through a proxy, that address
would be out of sight.
"""

import http.client
import io
import ipaddress
import re
import socket
import ssl
import string
import threading
import time
import urllib.request
import urllib.response
from collections.abc import Collection, Iterable
from contextlib import ExitStack, closing, suppress
from typing import Any
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from ..core.settings.pool import DownloadSettings

PORTS = {"http": 80, "https": 443}
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 5
PLACEHOLDER_NAME = re.compile(r"^removed\b|placeholder|unavailable|(?<![a-z])no[_-]?image")
"""A redirect to a file with such a name is how hosts say that an image is gone."""
USER_AGENT = "domainbridge"
OPT_OUTS = ("noai", "noimageai", "noindex", "noimageindex", "none")
"""The `X-Robots-Tag` directives that refuse this use of an image."""
AGENT_PREFIX = re.compile(r"(?!max-|unavailable_after)([a-z*][\w-]*)\s*:\s*(.*)")
GLOBAL_V6 = ipaddress.ip_network("2000::/3")
NAT64 = ipaddress.ip_network("64:ff9b::/96")
NOT_PUBLIC = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "168.63.129.16/32", "2001::/23")))
"""Protocol assignments, and Azure's host service, which some Python versions take for global."""
CAUSES = (
    *("bad URL", "private address", "unknown host", "no connection", "bad certificate", "timeout"),
    *("too many redirects", "not found", "access denied", "server error", "too large"),
    *("too many pixels", "not an image", "placeholder", "opted out"),
)


class Failure(Exception):
    """Why a URL gave no image. The message is one of `CAUSES`, never a server's text."""


def is_public(address: str) -> bool:
    """Whether an IP address is on the open internet, as is any IPv4 address that it wraps."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(ip.packed[-4:]) if ip in NAT64 else None
        if inner := ip.ipv4_mapped or ip.sixtofour or translated:
            return is_public(str(inner))
        if ip not in GLOBAL_V6:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in net for net in NOT_PUBLIC)


def is_allowed(host: str, port: int, allow_hosts: Collection[str]) -> bool:
    """Whether the user has named this host, alone or with this port."""
    name = f"[{host}]" if ":" in host else host
    return not {host, name, f"{name}:{port}"}.isdisjoint(map(str.lower, allow_hosts))


def opts_out(tags: Iterable[str]) -> bool:
    """Whether `X-Robots-Tag` headers refuse us. An agent's name holds for the rest of its header.

    img2dataset's own check misses `noai, max-snippet:0`, taking all before a colon for an agent.
    """
    for tag in tags:
        agent = "*"
        for directive in map(str.strip, tag.lower().split(",")):
            if named := AGENT_PREFIX.fullmatch(directive):
                agent, directive = named.groups()
            if agent in ("*", USER_AGENT) and directive in OPT_OUTS:
                return True
    return False


class GuardedOpener(urllib.request.OpenerDirector):
    """Once installed, it is what `urlopen` uses. It returns whole bodies or raises `Failure`."""

    def __init__(self, limits: DownloadSettings) -> None:
        super().__init__()
        self._limits, self._tls = limits, ssl.create_default_context()

    def open(self, fullurl: Any, data: Any = None, timeout: Any = None) -> Any:
        deadline = time.monotonic() + self._limits.timeout
        try:
            return self._follow(fullurl.full_url, dict(fullurl.header_items()), deadline)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Failure("timeout" if time.monotonic() >= deadline else _cause(error)) from error

    def _follow(self, url: str, headers: dict[str, str], deadline: float) -> Any:
        for _ in range(MAX_REDIRECTS + 1):
            with ExitStack() as stack:
                response = self._request(url, headers, deadline, stack)
                if response.status not in REDIRECTS or not response.headers.get("Location"):
                    body = io.BytesIO(self._body(response, deadline))
                    return urllib.response.addinfourl(body, response.headers, url, response.status)
                # http.client reads headers as Latin-1, so this gives back the bytes that were sent.
                target = quote(response.headers["Location"], string.punctuation, "latin-1")
            source, url = url, urljoin(url, target)
            if _names_placeholder(url) and not _names_placeholder(source):
                raise Failure("placeholder")
        raise Failure("too many redirects")

    def _request(
        self, url: str, headers: dict[str, str], deadline: float, stack: ExitStack
    ) -> http.client.HTTPResponse:
        parts = urlsplit(url)
        if parts.scheme not in PORTS or not parts.hostname:
            raise Failure("bad URL")
        host, port = parts.hostname, parts.port or PORTS[parts.scheme]
        connection = stack.enter_context(closing(http.client.HTTPConnection(host, port)))
        connection.default_port = PORTS[parts.scheme]
        connection.sock = self._connect(host, port, deadline)
        _cut_at(deadline, connection.sock, stack)
        if parts.scheme == "https":
            connection.sock = self._tls.wrap_socket(connection.sock, server_hostname=host)
        target = urlunsplit(("", "", parts.path or "/", parts.query, ""))
        connection.request("GET", quote(target, string.punctuation), headers=headers)
        return stack.enter_context(connection.getresponse())

    def _connect(self, host: str, port: int, deadline: float) -> socket.socket:
        answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [str(answer[4][0]) for answer in answers]
        if not is_allowed(host, port, self._limits.allow_hosts):
            addresses = list(filter(is_public, addresses))
        if not addresses:
            raise Failure("private address")
        for address in addresses[:-1]:
            with suppress(OSError):
                return socket.create_connection((address, port), _time_left(deadline))
        return socket.create_connection((addresses[-1], port), _time_left(deadline))

    def _body(self, response: http.client.HTTPResponse, deadline: float) -> bytes:
        if response.status != 200:
            raise Failure(_status_cause(response.status))
        if opts_out(response.headers.get_all("X-Robots-Tag", [])):
            raise Failure("opted out")
        body, most = bytearray(), self._limits.max_mb * 1e6
        # Block by block, since `read(n)` has no bound when a chunk claims a negative size.
        while len(body) + (response.length or 0) <= most and (block := response.read1(2**16)):
            body += block
        if len(body) + (response.length or 0) > most:
            raise Failure("too large")
        _time_left(deadline)
        if response.length:
            raise http.client.IncompleteRead(b"")
        return bytes(body)


def _cut_at(deadline: float, connection: socket.socket, stack: ExitStack) -> None:
    """A socket's timeout is per read, which a server that drips bytes never trips."""
    twin = stack.enter_context(connection.dup())

    def cut() -> None:
        with suppress(OSError):
            twin.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(_time_left(deadline), cut)
    timer.start()
    stack.callback(timer.cancel)


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _names_placeholder(url: str) -> bool:
    name = urlsplit(url).path.rpartition("/")[2].lower()
    return PLACEHOLDER_NAME.search(name) is not None


def _status_cause(status: int) -> str:
    if status in (404, 410):
        return "not found"
    return "server error" if status >= 500 or status in (408, 429) else "access denied"


def _cause(error: Exception) -> str:
    causes = {
        TimeoutError: "timeout",
        socket.gaierror: "unknown host",
        ssl.SSLCertVerificationError: "bad certificate",
        ValueError: "bad URL",
        http.client.InvalidURL: "bad URL",
    }
    return next((name for kind, name in causes.items() if isinstance(error, kind)), "no connection")

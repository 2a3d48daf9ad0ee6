"""An image server on loopback that misbehaves in each of the ways that the web does."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.index.making import picture


class Handler(BaseHTTPRequestHandler):
    """Serves `/KIND/ARGUMENT`, and notes each path on its server."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _, kind, argument = self.path.split("/", 2)
        with suppress(OSError):
            getattr(self, kind)(unquote(argument))

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def image(self, seed):
        self.reply(picture(int(seed.partition(" ")[0])))

    def sized(self, side):
        self.reply(picture(0, (int(side), int(side))))

    def status(self, code):
        self.reply(b"", int(code))

    def flaky(self, seed):
        self.status(503) if self.server.requests.count(self.path) == 1 else self.image(seed)

    def html(self, _):
        self.reply(b"<html>Not here</html>")

    def robots(self, directives):
        self.reply(picture(len(directives) + 100), X_Robots_Tag=directives)

    def redirect(self, target):
        self.reply(b"", 302, Location=target)

    def moved(self, name):
        self.redirect(f"/named/{bytes.fromhex(name).decode()}")

    def named(self, _):
        self.image("0")

    def negative(self, _):
        self.reply(b"-1\r\n" + bytes(10**5), Content_Length=None, Transfer_Encoding="chunked")
        self.rfile.read()

    def loop(self, _):
        self.redirect(self.path)

    def cut(self, _):
        self.reply(picture(0)[:100], Content_Length=5000)

    def endless(self, _):
        self.reply(b"", Content_Length=None)
        while True:
            self.wfile.write(bytes(2**16))

    def drip(self, where):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if where == "body" else b"X-Slow: "))
        while True:
            self.wfile.write(b"x")
            time.sleep(0.05)


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(tls=None):
    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http{'s' * bool(tls)}://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

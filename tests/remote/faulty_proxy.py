"""A proxy on loopback that spoils chosen requests on their way to a server of ours."""

import http.client
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.remote.servers import _require_isolation


class FaultyProxy(ThreadingHTTPServer):
    """Passes requests on to `target`.

    Attributes:
        fault: Takes a request's method and path, and gives None, a status to reply with, "drop" to
            hang up at once, "lose" to hang up once the server has acted, or "stall".
        log: The method and path of each request.
    """

    request_queue_size = 256

    def __init__(self, target):
        _require_isolation()
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.fault, self.log = urlsplit(target).netloc, lambda *_: None, []
        self.options = {"endpoint_url": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # clients are killed, and hang up

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.log.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            return self._reply(fault, [("Content-Length", "0")], b"")
        if fault in (None, "lose"):
            connection = http.client.HTTPConnection(self.server.target)
            headers = {k: x for k, x in self.headers.items() if k.lower() != "expect"}
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            passed = [x for x in reply.getheaders() if x[0].lower() != "connection"]
            data = reply.read()
            connection.close()
            if fault is None:
                return self._reply(reply.status, passed, data)
        if fault == "stall":
            self.connection.recv(1)  # until the client gives up
        self.close_connection = True
        return self.connection.shutdown(socket.SHUT_RDWR)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

"""A loopback server in front of the real S3, which can give the replies of a store in trouble."""

import contextlib
import http.client
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        self.close_connection = True
        with contextlib.suppress(OSError):
            (self.server.fault(self) or _Request.pass_on)(self)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = serve

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def ask_the_store(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as store:
            store.request(self.command, self.path, self.body(), dict(self.headers))
            response = store.getresponse()
            return response.status, response.read(), response.getheader("Content-Length")

    def pass_on(self):
        self.reply(*self.ask_the_store())

    def reply(self, status, data, length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(data))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def error(status, code, *, early=False):
    """An early one comes before the body has been read."""

    def answer(request):
        if not early:
            request.body()
        request.reply(status, f"<Error><Code>{code}</Code></Error>".encode())

    return answer


class Front(ThreadingHTTPServer):
    """It speaks TLS, with a CA of its own. `fault` gives the way to answer a request, or None."""

    def __init__(self, target, folder):
        super().__init__(("127.0.0.1", 0), _Request)
        self.target, self.authority = target, str(folder / "ca.pem")
        self.endpoint = f"https://127.0.0.1:{self.server_port}"
        self.heal()
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.cert_pem.write_to_path(self.authority)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def heal(self):
        self.fault = lambda request: None

    def fail(self, method, buffer, answers):
        """Answer the next such requests for a buffer's objects in these ways. Returns those that are left."""
        left = list(answers)
        self.fault = lambda one: left and one.command == method and f"/{buffer}." in one.path and left.pop(0)
        return left

    def handle_error(self, *_):
        """Clients hang up on a certificate that they do not trust."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

"""A loopback TCP proxy that breaks connections in the ways a network does."""

import contextlib
import random
import socket
import threading
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass(eq=False)
class _Link:
    near: socket.socket
    far: socket.socket
    stalled: bool = False

    def shut(self):
        for end in (self.near, self.far):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, target_port, seed=0):
        self.cut_rate = 0.0
        """The chance that a chunk of bytes is passed on in part only, and its connection closed."""
        self.cuts = 0
        self.moved = 0
        """Bytes passed on, in both directions."""
        self._refusing = False
        self._target = ("127.0.0.1", target_port)
        self._random = random.Random(seed)
        self._links = set()
        self._closed = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def sever(self):
        """Close the connections that are open now."""
        for link in list(self._links):
            link.shut()

    @contextlib.contextmanager
    def down(self):
        """Let nothing through while the block runs."""
        self._refusing = True
        self.sever()
        try:
            yield
        finally:
            self._refusing = False

    def stall(self):
        """Stop reading from the connections that are open now, for good, and leave them open."""
        for link in list(self._links):
            link.stalled = True

    def _accept(self):
        with self._listener:
            while True:
                near, _ = self._listener.accept()
                if self._closed.is_set():
                    return near.close()
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link = _Link(near, far)
            self._links.add(link)
            if self._refusing:
                link.shut()
            back = threading.Thread(target=self._pump, args=(link, far, near), daemon=True)
            back.start()
            self._pump(link, near, far)
            back.join()
            self._links.discard(link)

    def _pump(self, link, source, sink):
        with contextlib.suppress(OSError):
            while (chunk := source.recv(256 * 1024)) and not link.stalled:
                if len(chunk) > 1 and self._random.random() < self.cut_rate:
                    self.cuts += 1
                    sink.sendall(chunk[: self._random.randrange(1, len(chunk))])
                    break
                self.moved += len(chunk)
                sink.sendall(chunk)
        if link.stalled:
            self._closed.wait()
        link.shut()

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        # Closing a listener does not wake a thread that waits on it; a connection does.
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()
        self.sever()


@contextlib.contextmanager
def proxied(url):
    """A proxy for a server on loopback, and the URL that goes through it."""
    port = urlsplit(url).port
    with Proxy(port) as proxy:
        yield proxy, url.replace(f":{port}", f":{proxy.port}")

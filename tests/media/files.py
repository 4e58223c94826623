"""Pictures, as files and as URLs, and a host on loopback that serves them."""

import base64
import io
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image


def picture(shift=0):
    """Each quarter has its own grey, and the last is white."""
    image = Image.new("RGB", (48, 32), "white")
    for level, box in ((0, (0, 0, 24, 16)), (80, (24, 0, 48, 16)), (160, (0, 16, 24, 32))):
        image.paste((level + shift,) * 3, box)
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


@contextmanager
def image_host():
    """Yields a server that notes the paths that it is `asked` for. /to/URL redirects."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if self.path == "/held":
                server.is_holding.set()
                server.release.wait(60)
            target = self.path if self.path == "/loop" else self.path.partition("/to/")[2]
            with suppress(ConnectionError):
                self.send_response(302 if target else 404 if "missing" in self.path else 200)
                self.send_header("Location", target)
                self.end_headers()
                self.wfile.write(saved(picture()))
                while self.path == "/endless":
                    self.wfile.write(bytes(2**16))

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.is_holding, server.release = [], threading.Event(), threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield server
    finally:
        server.release.set()
        server.shutdown()
        server.server_close()

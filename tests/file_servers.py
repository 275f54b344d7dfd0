"""Real HTTP and FTP servers on loopback, which can cut a file off or stall in the middle of it."""

import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.filesystems import AbstractedFS
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

PASSWORD = "p@ss/word"


class Site:
    """What the servers serve, and what they were asked for."""

    def __init__(self, folder):
        self.folder = folder
        self.asked, self.headers = [], []
        self.cut, self.stalled, self.redirects = set(), set(), {}
        self.closing = threading.Event()


@contextmanager
def http_server(site, tls=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append(self.path[1:])
            site.headers.append(self.headers)
            name = unquote(self.path[1:].partition("?")[0])
            if name in site.redirects:
                self.send_response(302)
                self.send_header("Location", site.redirects[name])
                return self.end_headers()
            if not (site.folder / name).is_file():
                return self.send_error(404)
            body = (site.folder / name).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if name in site.cut | site.stalled else body)
            return name in site.stalled and site.closing.wait()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        finally:
            site.closing.set()
            server.shutdown()


@contextmanager
def ftp_server(site):
    class Files(AbstractedFS):
        def open(self, filename, mode):
            site.asked.append(name := self.fs2ftp(filename)[1:])
            body = (site.folder / name).read_bytes()
            if name in site.stalled:
                site.closing.wait()
            # The server then reports success, so only the size shows the loss.
            file = io.BytesIO(body[: len(body) // 2] if name in site.cut else body)
            file.name = filename
            return file

    class Handler(FTPHandler):
        authorizer, abstracted_fs = DummyAuthorizer(), Files
        use_sendfile, auth_failed_timeout = False, 0

    def serve():
        while not site.closing.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    Handler.authorizer.add_user("me", PASSWORD, str(site.folder))
    server = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop())
    (thread := threading.Thread(target=serve)).start()
    try:
        yield f"ftp://me:${{env.FTP_LOGIN}}@127.0.0.1:{server.address[1]}"
    finally:
        site.closing.set()
        thread.join()

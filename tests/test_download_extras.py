"""`download` over SFTP, from a real server, and over S3, from a stand-in for its two requests."""

import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import paramiko
import pytest

BODY = bytes(range(251)) * 40_000  # more than one window of either protocol


@contextmanager
def serving(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@pytest.fixture
def download(project):
    """Runs the command with a home folder of its own, so that nobody's real keys are read."""

    async def run(url, expect=0, **env):
        project.write("get", f"tasks: [{{download: '{url}', to: in/a}}]")
        env["HOME"], env["SSH_AUTH_SOCK"] = str(project.folder), ""
        return (await project.enlist("run", "get", expect=expect, env=env)).text

    return run


async def test_sftp_fetches_a_file_only_from_a_known_host(project, download):
    key, served = paramiko.ECDSAKey.generate(), project.folder / "served"
    served.write_bytes(BODY)

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, *login):
            return paramiko.AUTH_SUCCESSFUL if login == ("me", "p@ss") else paramiko.AUTH_FAILED

        def check_channel_request(self, *_):
            return paramiko.OPEN_SUCCEEDED

    class Files(paramiko.SFTPServerInterface):
        def open(self, path, *_):
            if path != "/a file":
                return paramiko.SFTP_NO_SUCH_FILE
            handle = paramiko.SFTPHandle()
            handle.readfile = served.open("rb")
            handle.stat = lambda: paramiko.SFTPAttributes.from_stat(served.stat())
            return handle

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with paramiko.Transport(self.request) as transport:
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
                transport.start_server(threading.Event(), Login())
                transport.join()

    with serving(Handler) as port:
        url = f"sftp://me:p%40ss@127.0.0.1:{port}/a%20file"
        assert key.fingerprint in await download(url, expect=1)
        (project.folder / ".ssh").mkdir()
        known = f"[127.0.0.1]:{port} {key.get_name()} {key.get_base64()}\n"
        (project.folder / ".ssh" / "known_hosts").write_text(known)
        assert "No such file" in await download(f"{url}s", expect=1)
        assert not (project.folder / "in" / "a").exists()
        await download(url)
    assert (project.folder / "in" / "a").read_bytes() == BODY


async def test_s3_fetches_an_object_in_ranges(project, download):
    ranges = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, size):
            self.send_response(status if self.path == "/bucket/day/a" else 404)
            self.send_header("Content-Length", str(size))
            self.send_header("ETag", '"1"')
            self.end_headers()

        def do_HEAD(self):
            self.answer(200, len(BODY))

        def do_GET(self):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            ranges.append(first)
            self.answer(206, len(part := BODY[first : last + 1]))
            self.wfile.write(part)

    with serving(Handler) as port:
        await download(
            "s3://bucket/day/a",
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
            AWS_ACCESS_KEY_ID="me",
            AWS_SECRET_ACCESS_KEY="hush",
            AWS_EC2_METADATA_DISABLED="true",
        )
    assert (project.folder / "in" / "a").read_bytes() == BODY
    assert len(ranges) > 1

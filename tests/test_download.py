"""`download` leaves a whole file or none, and its checkpoint holds only with that file."""

import os
import ssl
import sys

import pytest
import trustme

from tests.file_servers import PASSWORD, Site, ftp_server, http_server
from tests.project import eventually

BODY = bytes(range(256)) * 4000


@pytest.fixture
def site(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("FTP_LOGIN", PASSWORD)
    site = Site(project.folder / "served")
    site.folder.mkdir()
    for name in "abc":
        (site.folder / name).write_bytes(name.encode() + BODY)
    with http_server(site) as site.http, ftp_server(site) as site.ftp:
        yield site


@pytest.fixture
def download(project, site):
    """Gives the failure's text, if there is one."""

    async def run(url, to="in/a", more="", **values):
        task = f"{{download: '{url}', to: '{to}', {more}}}"
        project.write("get", f"parameters: {{v: {{type: text, default: a}}}}\ntasks: [{task}]")
        failure = (await project.run("get", values)).attempt.failure
        return failure and f"{failure.error} {failure.detail}"

    return run


def arrived(project):
    return {path.name: path.read_bytes() for path in (project.folder / "in").iterdir()}


@pytest.mark.parametrize("third", ["http", "ftp"])
async def test_a_rerun_fetches_only_the_files_that_this_machine_lacks(project, site, third):
    package = f"""
        transaction: not_supported
        tasks:
          - {{name: a, download: "{site.http}/a", to: in/a}}
          - {{name: b, download: "{site.ftp}/b", to: in/b}}
          - {{name: c, download: "{getattr(site, third)}/c", to: in/c}}
    """
    project.write("night", package)
    today = {name: name.encode() + BODY for name in "abc"}
    for job, expected in [("here", ["c"]), ("elsewhere", ["a", "b", "c"])]:
        site.cut = {"c"}
        assert (await project.run("night", id=job)).attempt.failure.task == "c"
        assert arrived(project) == {"a": today["a"], "b": today["b"]}
        site.cut, site.asked = set(), []
        for name in "abc" if job == "elsewhere" else "":
            (project.folder / "in" / name).write_bytes(b"y" + BODY)  # yesterday's, just as long
        assert not (await project.run("night", id=job)).attempt.failure
        assert site.asked == expected
        assert arrived(project) == today
        (project.folder / "in/c").unlink()


@pytest.mark.parametrize("has_nameless_files", [True, False])
async def test_a_stalled_download_times_out_and_keeps_the_old_file(
    project, site, download, monkeypatch, has_nameless_files
):
    if not has_nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    assert not await download(f"{site.http}/b")
    site.stalled = {"a"}
    for server in (site.http, site.ftp):
        assert "timed out" in await download(f"{server}/a", more="timeout: 300ms")
        assert arrived(project) == {"a": b"b" + BODY}


async def test_a_killed_download_leaves_no_file_and_the_next_run_fetches_it(project, site):
    project.write("get", f"tasks: [{{download: '{site.http}/a', to: in/a}}]")
    site.stalled = {"a"}
    run = await project.start("run", "get", "--id", "1")
    await eventually(lambda: site.asked)
    await run.kill()
    assert "a" not in arrived(project)
    assert not arrived(project) or sys.platform != "linux"
    site.stalled = set()
    await project.until(
        "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND database ="
        " (SELECT oid FROM pg_database WHERE datname = current_database())",
        0,
    )
    assert not (await project.run("get", id="1")).attempt.failure
    assert arrived(project) == {"a": b"a" + BODY}


async def test_https_needs_a_trusted_certificate(project, site, download):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with http_server(site, tls) as url, authority.cert_pem.tempfile() as trusted:
        assert "certificate verify failed" in await download(f"{url}/a")
        await project.enlist("run", "get", env={"SSL_CERT_FILE": trusted})
    assert arrived(project) == {"a": b"a" + BODY}


async def test_errors_name_the_cause_and_no_credentials(site, download, monkeypatch, caplog):
    monkeypatch.setenv("FTP_LOGIN", "hush")
    for absent in ("paramiko", "s3fs"):
        (site.folder / f"{absent}.py").write_text("raise ImportError")
        monkeypatch.delitem(sys.modules, absent, raising=False)
    monkeypatch.syspath_prepend(site.folder)
    site.redirects = {"loop": "/loop?sig=hush", "odd": "gopher://127.0.0.1/a?sig=hush"}
    http = site.http.replace("//", "//me:hush@")
    for url, cause in [
        (f"{http}/absent?sig=hush", "/absent to in/a: the server answered 404"),
        (f"{http}/loop?sig=hush", "redirects again and again"),
        (f"{http}/odd", "gopher"),
        (f"{site.ftp}/a", "530 Authentication failed"),
        ("sftp://me:hush@127.0.0.1/a", 'extra "sftp"'),
        ("s3://me:hush@bucket/a", 'extra "s3"'),
    ]:
        error = await download(url)
        assert cause in error
        assert "hush" not in error + caplog.text


async def test_headers_follow_a_redirect_only_to_the_same_server(site, download):
    with http_server(site) as elsewhere:
        site.redirects = {"first": "/second", "second": f"{elsewhere}/a"}
        assert not await download(f"{site.http}/first", more="headers: {X-Key: 'k ${v}'}")
    assert [headers["X-Key"] for headers in site.headers] == ["k a", "k a", None]


async def test_a_jobs_value_stays_in_its_place_in_a_url(project, site, download):
    name = "@x:1?y=#%2e é&"
    (site.folder / name).write_bytes(b"odd")
    for url in (f"{site.ftp}/${{v}}", f"{site.http}/${{v}}?q=${{v}}&sig=a%2Fb"):
        assert not await download(url, v=name)
    spelt = "%40x%3A1%3Fy%3D%23%252e%20%C3%A9%26"
    assert site.asked == [name, f"{spelt}?q={spelt}&sig=a%2Fb"]


async def test_a_jobs_value_cannot_leave_the_authors_folder(project, site, download):
    for value in ("../a", "/a", "b/../../a", ".."):
        assert "could lead out" in await download(f"{site.http}/sub/${{v}}", v=value)
        assert "could lead out" in await download(f"{site.http}/a", "in/${v}", v=value)
    for task in ("load: 'in/${v}', table: t", "files: 'in/${v}', as: f, tasks: [sql: SELECT 1]"):
        project.write("read", f"parameters: {{v: text}}\ntasks: [{{{task}}}]")
        report = await project.run("read", {"v": "../served/a"})
        assert "could lead out" in report.attempt.failure.error
    assert site.asked == []

"""A data task that waits for its source holds up nothing else in the worker."""

from tests.file_servers import PASSWORD, Site, ftp_server, http_server
from tests.project import eventually

WAITING = """
    SELECT count(*) FROM pg_stat_activity
    WHERE wait_event = 'advisory' AND datname = current_database()
"""


async def test_a_job_runs_while_downloads_and_a_copy_are_stalled(project):
    await project.db.execute("CREATE TABLE numbers (n int); SELECT pg_advisory_lock(1)")
    (project.folder / "served").write_bytes(b"x" * 1000)
    site = Site(project.folder)
    site.stalled = {"served"}
    with http_server(site) as http, ftp_server(site) as ftp:
        stalled = {
            "http": f"download: '{http}/served', to: by_http",
            "ftp": f"download: '{ftp}/served', to: by_ftp",
            "copy": "copy: SELECT 1 AS n FROM pg_advisory_xact_lock(1), table: numbers",
        }
        for name, task in stalled.items():
            project.write(name, f"tasks: [{{{task}}}]")
            await project.submit(name)
        project.write("quick", "tasks: [sql: INSERT INTO numbers VALUES (2)]")
        await project.worker(env={"FTP_LOGIN": PASSWORD, "ENLIST_LOCK_TIMEOUT": "5m"})
        await eventually(lambda: len(site.asked), 2)
        await project.until(WAITING, 1)

        await project.submit("quick")
        await eventually(lambda: project.column("TABLE numbers"), [2])
        assert await project.column("SELECT job_id FROM enlist.attempts") == []

"""A package with a queue of its own, which keeps its jobs away from other workers."""

from tests.project import eventually

RAN = "SELECT id FROM ran ORDER BY 1"
WRITE = "tasks: [sql: INSERT INTO ran VALUES (:job_id)]"


async def test_jobs_reach_their_packages_queue_whoever_submits_them(project):
    await project.db.execute("CREATE TABLE ran (id text)")
    project.write("quick", WRITE)
    project.write("slow", f"queue: {project.queue}.slow\n{WRITE}")
    project.write("sender", "tasks: [{submit: slow, id: follow-up}]")
    await project.submit("slow", id="amqp")
    await project.submit("sender")
    await project.submit("quick", id="quick")
    await project.db.execute("SELECT enlist.submit('slow', id => 'sql')")
    await project.enlist("submit", "slow", "--id", "command")

    await project.burst("--queue", project.queue)
    assert await project.column(RAN) == ["quick"]
    await eventually(lambda: project.ready(".slow"), 4)

    await project.burst()  # with no --queue, it takes every queue that its packages name
    assert await project.column(RAN) == ["amqp", "command", "follow-up", "quick", "sql"]

"""Who is measured, and the command that starts one worker process of each."""

from dataclasses import dataclass, field

from benchmarks.workload import QUEUE

# For each process of a peer. In trials on two cores neither more nor less was faster.
CONNECTIONS = 8
PREFETCH = 128


@dataclass(frozen=True)
class Contender:
    title: str
    app: str = ""
    worker: str = ""
    set_up: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    # The queue on which each worker holds exactly one subscription.
    roll_call: str = QUEUE


def enlist(title: str, package: str, options: str = "") -> Contender:
    return Contender(
        title,
        "benchmarks.apps.with_enlist",
        f"enlist worker {options}",
        set_up="enlist migrate",
        environment={"BENCHMARK_PACKAGE": package},
        roll_call=f"{QUEUE}.dead",
    )


PEERS = {
    "dramatiq": Contender(
        "Dramatiq",
        "benchmarks.apps.with_dramatiq",
        f"dramatiq {{app}} --processes 1 --threads {CONNECTIONS}",
        environment={"dramatiq_queue_prefetch": str(PREFETCH)},
    ),
    "celery": Contender(
        "Celery",
        "benchmarks.apps.with_celery",
        # On this job the solo pool beat both prefork and threads.
        "celery --app {app} worker --without-gossip --without-mingle --without-heartbeat "
        "--pool solo --concurrency 1",
    ),
    "taskiq": Contender(
        "Taskiq",
        "benchmarks.apps.with_taskiq",
        "taskiq worker {app}:broker --workers 1 --ack-type when_executed --no-parse "
        "--log-level WARNING",
    ),
    "faststream": Contender(
        "FastStream", "benchmarks.apps.with_faststream", "faststream run {app}:app"
    ),
}
ENLIST = {"enlist-yaml": enlist("Enlist, YAML", "order_read_committed")}
ENLIST_VARIANTS = {
    "enlist-serializable": enlist("Enlist, YAML, serializable", "order_serializable"),
    "enlist-python": enlist("Enlist, Python", "order_python"),
}

-- One row for each job that has been decided or begun. `pending` means that it may still run.
CREATE TABLE enlist.receipts (
    job_id text COLLATE "C" PRIMARY KEY,
    state text NOT NULL,  -- pending, done, dead or cancelled
    digest bytea,  -- null for a cancellation, which matches any job
    package text,
    attempts integer NOT NULL DEFAULT 0,  -- failed ones, since the submit or the last replay
    deaths integer NOT NULL DEFAULT 0,  -- workers that died while they ran it
    started_by uuid,  -- the worker that is running a redelivery
    retry_delay float8,  -- seconds from its last failure, at changed_at, to its next attempt
    result jsonb,
    changed_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX receipts_finished ON enlist.receipts (changed_at) WHERE state IN ('done', 'cancelled');
CREATE INDEX receipts_retrying ON enlist.receipts (package) WHERE state = 'pending' AND attempts > 0;

-- Failed attempts. A dead letter takes them over as its history.
CREATE TABLE enlist.attempts (
    job_id text COLLATE "C" NOT NULL,
    number integer NOT NULL,
    details jsonb NOT NULL,
    PRIMARY KEY (job_id, number)
);

CREATE TABLE enlist.checkpoints (
    job_id text COLLATE "C" NOT NULL,
    path text COLLATE "C" NOT NULL,
    state text NOT NULL,  -- done, failed, skipped, or list for a loop's frozen list
    data text,  -- JSON; jsonb would refuse a NUL in a variable
    PRIMARY KEY (job_id, path)
);

CREATE TABLE enlist.outbox (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    due_at timestamptz NOT NULL DEFAULT now(),
    message_id text COLLATE "C" NOT NULL,
    package text,  -- set if the message is a job, whose id is then message_id
    exchange text NOT NULL DEFAULT '',
    routing_key text,  -- null: the package's queue
    body bytea NOT NULL,
    headers jsonb,
    sender text COLLATE "C",  -- the job that wrote the row
    failures integer NOT NULL DEFAULT 0
);
CREATE INDEX outbox_due ON enlist.outbox (due_at);
CREATE INDEX outbox_jobs ON enlist.outbox (message_id);

-- Under `enlist.run` a test's messages come here instead, where no worker looks.
CREATE TABLE enlist.rehearsed (rehearsal text NOT NULL, message enlist.outbox NOT NULL);
CREATE FUNCTION enlist.rehearse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO enlist.rehearsed VALUES (current_setting('enlist.rehearsal'), NEW);
    RETURN NULL;
END $$;
CREATE TRIGGER rehearse BEFORE INSERT ON enlist.outbox FOR EACH ROW
WHEN (current_setting('enlist.rehearsal', true) <> '') EXECUTE FUNCTION enlist.rehearse();

CREATE TABLE enlist.dead_letters (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    state text NOT NULL DEFAULT 'open',  -- open, replayed or discarded
    job_id text COLLATE "C",
    digest bytea,  -- null if the message could not be read as a job
    package text,
    task text,
    reason text NOT NULL,
    error text NOT NULL,
    cause text NOT NULL,  -- the error with its ids and numbers folded
    group_id text COLLATE "C" NOT NULL,  -- a hash of package, task and cause
    exchange text NOT NULL DEFAULT '',
    routing_key text NOT NULL,  -- a job's queue
    body bytea NOT NULL,
    properties jsonb NOT NULL,
    job bytea,  -- the job that another system's message was mapped to
    attempts jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    closed_at timestamptz,
    replayed_as text COLLATE "C",  -- the job's id, if it was replayed under another
    edited bytea  -- what was sent in place of the body, if it was edited
);
CREATE INDEX dead_letters_jobs ON enlist.dead_letters (job_id);
CREATE INDEX dead_letters_groups ON enlist.dead_letters (state, group_id, id) INCLUDE (created_at);

-- The outcome of a transaction over several databases, until all of them have followed it.
CREATE TABLE enlist.decisions (
    id uuid PRIMARY KEY,
    outcome text NOT NULL,  -- commit or abort
    job_id text COLLATE "C",
    participants jsonb NOT NULL DEFAULT '{}',  -- each connection's name and database identity
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- The last job to hold each exclusive package; it holds it while its receipt is pending.
CREATE TABLE enlist.exclusive (
    package text PRIMARY KEY,
    job_id text COLLATE "C" NOT NULL,
    while_running boolean NOT NULL  -- for `enlist run`, which has no retries to hold it across
);

CREATE TABLE enlist.schedules (
    package text PRIMARY KEY,
    last_tick timestamptz NOT NULL
);

CREATE TABLE enlist.routes (
    package text PRIMARY KEY,
    queue text NOT NULL
);

CREATE TABLE enlist.queues (
    name text PRIMARY KEY,
    seen_empty_at timestamptz NOT NULL DEFAULT '-infinity'
);

CREATE TABLE enlist.workers (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    queues text[] NOT NULL,
    concurrency integer NOT NULL,
    running integer NOT NULL,
    procedures text[] NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    seen_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE enlist.activity (
    minute timestamptz PRIMARY KEY,
    done bigint NOT NULL,
    failed bigint NOT NULL
);

-- The advisory lock that whoever runs, cancels or dead-letters a job must hold.
CREATE FUNCTION enlist.job_lock(job_id text) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN pg_catalog.hashtextextended(job_id COLLATE "C", 7308899);

-- Queue a finished message. It runs with its owner's rights, so a producer needs none on tables.
CREATE FUNCTION enlist.enqueue(
    job_id text, package text, body bytea, delay interval, queue text, headers jsonb
) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF coalesce(package, '') = '' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'enlist.submit needs the name of a package';
    ELSIF octet_length(job_id) NOT BETWEEN 1 AND 255 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a job''s id must have 1 to 255 bytes';
    ELSIF octet_length(body) > 8388608 THEN
        RAISE program_limit_exceeded USING MESSAGE = 'a job may have at most 8 MiB',
            HINT = 'Store the data in a table and send its key.';
    ELSIF queue !~ '^[A-Za-z0-9 _.:@#,/+-]{1,200}$' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a queue''s name must be 1 to 200 ASCII letters, digits, spaces or -_.:@#,/+';
    END IF;
    INSERT INTO enlist.outbox (due_at, message_id, package, routing_key, body, headers)
    VALUES (clock_timestamp() + coalesce(delay, '0'), job_id, package, queue, body, headers);
    RETURN job_id;
END $$;
REVOKE ALL ON FUNCTION enlist.enqueue FROM PUBLIC;

CREATE FUNCTION enlist.submit(
    package text,
    parameters jsonb DEFAULT '{}',
    id text DEFAULT NULL,
    delay interval DEFAULT NULL,
    queue text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF jsonb_typeof(parameters) <> 'object' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a job''s parameters must be a JSON object of names and values';
    ELSIF parameters @? 'strict $.**{63} ? (@.type() == "object" || @.type() == "array")' THEN
        RAISE program_limit_exceeded USING MESSAGE = 'a job may be nested at most 64 levels deep';
    END IF;
    id := coalesce(id, gen_random_uuid()::text);
    RETURN enlist.enqueue(id, package, convert_to(
        jsonb_build_object('id', id, 'package', package, 'parameters', parameters)::text, 'UTF8'
    ), delay, queue, NULL);
END $$;

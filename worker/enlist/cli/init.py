"""`enlist init`."""

import json
from pathlib import Path

import click

from enlist.cli.options import json_option
from enlist.cli.output import print_json, say
from enlist.errors import InputError
from enlist.settings import DEV_FILE, FILE

SETTINGS = """\
# Flags beat ENLIST_* variables, which beat this file. While `enlist dev` runs in this folder,
# commands use its private servers. Keep a URL that holds a password in a variable.

# database_url = "postgresql://shop@localhost/shop"  # or ENLIST_DATABASE_URL
# broker_url = "amqp://localhost"  # or ENLIST_BROKER_URL
definitions = "definitions"
queue = "enlist.jobs"

# Further databases, for `connection: fulfilment` in a package.
# [connections]
# fulfilment = "postgresql://shop@localhost/fulfilment"  # or ENLIST_CONNECTION_FULFILMENT
"""
PACKAGE = """\
# yaml-language-server: $schema=../enlist.schema.json
description: Record a greeting. Both tasks commit together, once for each job id.
parameters:
  name: {type: text, default: world}
tasks:
  - name: create_table
    sql: CREATE TABLE IF NOT EXISTS greetings (words text NOT NULL)
  - name: greet
    sql: INSERT INTO greetings VALUES ('Hello, ' || :name) RETURNING words
    into: [greeting]
returns: [greeting]
"""
NEXT = """
Next, leave `enlist dev` running here, and in another terminal:
    enlist submit hello name=Ada --wait"""


@click.command()
@json_option
def init(as_json: bool) -> None:
    """Write a starter enlist.toml and definitions/. Never overwrites."""
    import enlist.tasks  # noqa: F401  # registers the kinds of task that the schema lists
    from enlist.model.schema import json_schema

    files = {
        FILE: SETTINGS,
        Path("definitions/hello.yaml"): PACKAGE,
        Path("enlist.schema.json"): json.dumps(json_schema(), indent=2) + "\n",
        DEV_FILE.with_name(".gitignore"): "*\n",
    }
    kept = [path for path in files if path.exists() or path.is_symlink()]
    written = [path for path in files if path not in kept]
    for path in written:
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_text(files[path], encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error}. Run this in a folder that you can write to."
            ) from None
    if as_json:
        return print_json({"written": [*map(str, written)], "kept": [*map(str, kept)]})
    for path in files:
        say(f"Kept {path} as it is." if path in kept else f"Wrote {path}.")
    return say(NEXT)

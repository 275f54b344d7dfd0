import json
import os
import re
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest

from enlist.errors import InputError
from enlist.redaction import presentable
from enlist.settings import DEV_FILE, FILE, Settings, load_settings
from tests.project import REPOSITORY

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("ENLIST_")]:
        monkeypatch.delenv(name)


def leave_dev_file(pid, **settings):
    DEV_FILE.parent.mkdir()
    DEV_FILE.write_text(json.dumps({"pid": pid, "settings": settings}))


def test_flags_beat_variables_which_beat_dev_which_beats_the_file(monkeypatch):
    FILE.write_text('queue = "file"\n[connections]\na = "postgres://file"\nb = "postgres://file"')
    assert load_settings().queue == "file"
    leave_dev_file(os.getpid(), queue="dev")
    assert load_settings().queue == "dev"
    monkeypatch.setenv("ENLIST_QUEUE", "variable")
    monkeypatch.setenv("ENLIST_CONNECTION_B", "postgres://variable")
    assert load_settings(queue=None).queue == "variable"
    assert load_settings(queue="flag").queue == "flag"
    assert load_settings().connections == {"a": "postgres://file", "b": "postgres://variable"}


def test_the_file_of_a_dev_that_was_killed_is_ignored():
    with subprocess.Popen(["true"]) as ended:
        pass
    leave_dev_file(ended.pid, queue="dev")
    assert load_settings() == Settings()


def test_a_file_saved_on_windows_reads_the_same():
    FILE.write_bytes('\ufeffdefinitions = "définitions"\r\ngrace = "1m30s"\r\n'.encode())
    assert load_settings() == Settings(definitions=Path("définitions"), grace=90)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\nqeue = "a"', 'enlist.toml:2: qeue is not a setting. Did you mean "queue"?'),
        ("queue = a", 'line 1, column 9). Write each setting as key = "value".'),
        ("concurrency = 0", "enlist.toml:1: concurrency must be between 1 and 10000."),
        ('grace = "soon"', "enlist.toml:1: grace must be a duration with its unit"),
        ('queue = "é"', "enlist.toml:1: queue must be 1 to 200 ASCII letters"),
        ('broker_url = "localhost:5672"', "broker_url must be a URL such as amqp://"),
        ('database_url = "postgres://u:top/secret@h/d"', "in its password percent-encoded"),
        ('broker_url = "amqp://h?cafile=enlist.toml"', "does not use TLS. Write amqps://"),
        ('database_url = "postgres://h?sslrootcert=no.pem"', "no.pem, a file that cannot be read"),
        ('connections = "postgres://h"', "connections must be a table"),
        ('[connections]\nhome = "postgres://h"', "enlist.toml:2: home needs a name"),
        ('[connections]\nqueue = "a"', "Move it above [connections]."),
    ],
)
def test_a_wrong_setting_gets_its_place_and_its_cure(text, message):
    FILE.write_text(text)
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        load_settings()
    assert "secret" not in str(refusal.value)


def test_a_file_in_another_encoding_is_named():
    FILE.write_text('queue = "a"', encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load_settings()


def test_a_password_is_hidden_wherever_it_turns_up():
    settings = load_settings(database_url="postgresql://shop:open%20sesame@db/shop")
    assert "sesame" not in repr(settings)
    assert presentable("said open sesame to amqp://a:b@c") == "said *** to amqp://a:***@c"


def test_the_manual_gives_every_setting_with_its_default():
    page = (REPOSITORY / "docs" / "operations.md").read_text()
    table = page.partition("## Settings")[2].partition("## Commands")[0]
    rows = dict(re.findall(r"^\| `\[?(\w+)\]?` \| `?(.*?)`? ?\|", table, re.MULTILINE))
    assert set(rows) == {field.name for field in fields(Settings)}
    assert load_settings(**{key: value for key, value in rows.items() if value}) == Settings()

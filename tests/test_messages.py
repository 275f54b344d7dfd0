"""The wire format, and whatever producers in other languages really send."""

import json
import struct
from datetime import UTC, datetime
from decimal import Decimal

import pika
import pika.data
import pytest
from anyio import to_thread
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pamqp.body import ContentBody
from pamqp.commands import Basic
from pamqp.frame import marshal
from pamqp.header import ContentHeader

from enlist import job as wire
from enlist.broker import frames
from enlist.values import to_json

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
numbers = st.integers() | st.decimals(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
parameters = st.dictionaries(st.text(), values, max_size=4)
names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=60)


def digest(text):
    return wire.decode(b'{"id": 1, "package": "p", "parameters": %s}' % text.encode()).digest


@seeded
@given(names, names, parameters)
def test_a_job_is_read_as_it_was_written(job_id, package, given):
    body = wire.encode(job_id, package, given)
    job = wire.decode(body)
    assert (job.id, job.package, job.parameters) == (job_id, package, given)
    assert job.digest == wire.digest_of(body)


@seeded
@given(parameters)
def test_the_digest_ignores_order_spacing_and_escapes(given):
    items = (f"\n{json.dumps(k)} : {to_json(v).decode()}" for k, v in reversed(given.items()))
    assert digest("{" + " , ".join(items) + "}") == digest(to_json(given).decode())


@seeded
@given(numbers, numbers)
@example(100, Decimal("1e2"))
@example(Decimal("19.90"), Decimal("19.9"))
@example(0, Decimal("-0.0"))
@example(10**150, Decimal("1e150"))
@example(10**40, 10**40 + 1)
def test_two_numbers_have_one_digest_only_if_they_are_equal(a, b):
    assert (digest(f'{{"n": {a}}}') == digest(f'{{"n": {b}}}')) == (a == b)


def test_the_digest_that_receipts_store_never_changes():
    # sha256 of ["p",{"a":[1,true,null,"é"],"b":19.9}], cut to 16 bytes
    assert (
        digest('{"b": 19.90, "a": [1.0, true, null, "\\u00e9"]}').hex()
        == "a21d58ec02544f07be1995bd948203ab"
    )
    assert len({digest(f'{{"a": {value}}}') for value in ("1", '"1"', "true", "[1]")}) == 4


@seeded
@given(parameters, st.integers(0), st.binary(max_size=4), st.integers(0, 4))
def test_damaged_bytes_are_a_job_or_unreadable_with_a_reason(given, place, junk, cut):
    body = wire.encode("id", "p", given)
    place %= len(body)
    try:
        assert wire.decode(body[:place] + junk + body[place + cut :]).id
    except wire.Unreadable as error:
        assert error.reason in ("unreadable", "no_id")


def body(job_id, value="1", package="note"):
    text = f'{{"id": {json.dumps(job_id)}, "package": "{package}", "parameters": {{"n": {value}}}}}'
    return text.encode()


def test_each_limit_admits_its_last_value_and_refuses_the_next():
    room = wire.MAX_BODY_BYTES - len(body(1, '""'))
    for make, last, complaint in [
        (lambda n: body(1, '"' + "x" * n + '"'), room, "the limit is 8,388,608"),
        (lambda n: body(1, "[" * n + "]" * n), wire.MAX_NESTING - 2, "more than 64 levels"),
        (lambda n: body("x" * n), wire.MAX_ID_BYTES, "1 to 255 bytes"),
    ]:
        assert wire.decode(make(last)).package == "note"
        with pytest.raises(wire.Unreadable, match=complaint):
            wire.decode(make(last + 1))


@pytest.fixture
async def shop(project):
    await project.db.execute("CREATE TABLE notes (id text, n numeric, attempt int)")
    project.write(
        "note",
        """
        retry: {delays: [50ms]}
        parameters: {n: decimal}
        tasks:
          - {name: write, sql: "INSERT INTO notes VALUES (:job_id, :n, :attempt)"}
          - {name: fail at first, sql: "SELECT 1 / (:attempt - 1)", when: ":n = 0"}
        """,
    )
    await project.declare()
    return project


async def send_with_pika(shop, messages):
    """pika sends bytes where the protocol wants text, as careless clients do."""

    def send():
        with pika.BlockingConnection(pika.URLParameters(shop.env["ENLIST_BROKER_URL"])) as link:
            channel = link.channel()
            channel.confirm_delivery()
            for content, found in messages:
                channel.basic_publish("", shop.queue, content, pika.BasicProperties(**found))

    await to_thread.run_sync(send)


class Encoded(bytes):
    """A header's value as it goes on the wire, for the types that pika never sends."""


ODD_PROPERTIES = {
    "header name": {"headers": {b"caf\xe9": 1}},
    "header value": {"headers": {"bytes": b"\xff\x00", "text": Encoded(b"S\0\0\0\2\xff\0")}},
    "message id": {"message_id": b"\xff\xfe", "correlation_id": b"\xe9", "content_type": b"\xe9"},
    "milliseconds": {"timestamp": 1_700_000_000_000},
    "nanoseconds": {"timestamp": 1_700_000_000_000_000_000},
    "header time": {"headers": {"at": Encoded(b"T" + struct.pack(">Q", 1_700_000_000_000_000))}},
    "floats": {
        "headers": {n: Encoded(b"d" + struct.pack(">d", float(n))) for n in ("1e300", "nan")}
    },
    "rich": {
        "headers": {"a": [Decimal("1.5"), {"b": datetime(2026, 1, 1, tzinfo=UTC)}, None, 2**62]}
    },
    "delivery mode": {"delivery_mode": 3, "priority": 200},
    "expiration": {"expiration": "600000"},
    "copied notes": {"headers": {"x-delivery-count": "many", "x-death": 7, "traceparent": 1}},
    "large": {"headers": {"stack": "x" * 120_000, "n" * 200: 1}},
}


def test_messages_of_two_channels_may_arrive_frame_by_frame_in_any_mixture():
    tap, heard = frames.Tap(), []
    tap._pass_on = lambda _: None

    def pieces(channel, body):
        tap.listeners[channel] = lambda *message: heard.append((channel, message[-1]))
        parts = [Basic.Deliver("tag", 1, False, "", "q"), ContentHeader(0, len(body))]
        return [
            marshal(part, channel) for part in (*parts, *map(ContentBody, body.partition(b" ")))
        ]

    mixed = zip(pieces(1, b"first body"), pieces(2, b"another one"), strict=True)
    for byte in b"".join(map(b"".join, mixed)):
        tap._feed(bytes([byte]))
    assert heard == [(1, b"first body"), (2, b"another one")]


async def test_odd_properties_stop_no_job_nor_its_retry_nor_its_dead_letter(shop, monkeypatch):
    encode_value = pika.data.encode_value

    def encode(pieces, value):
        if not isinstance(value, Encoded):
            return encode_value(pieces, value)
        pieces.append(bytes(value))
        return len(value)

    monkeypatch.setattr(pika.data, "encode_value", encode)
    for suffix, value in (("", "1"), (" again", "0"), (" dead", "true")):
        await send_with_pika(
            shop, [(body(k + suffix, value), v) for k, v in ODD_PROPERTIES.items()]
        )
    await shop.burst()
    expected = dict.fromkeys(ODD_PROPERTIES, 1) | {f"{name} again": 2 for name in ODD_PROPERTIES}
    assert dict(await shop.db.fetch("SELECT id, attempt FROM notes")) == expected
    dead = await shop.column("SELECT job_id FROM enlist.dead_letters")
    assert sorted(dead) == sorted(f"{name} dead" for name in ODD_PROPERTIES)


async def test_what_cannot_become_a_job_is_kept_byte_for_byte_and_the_rest_run(shop):
    hopeless = {
        b"": "unreadable",
        b"\xff\x00 not JSON": "unreadable",
        body("utf-16").decode().encode("utf-16"): "unreadable",
        body("cut")[:-1]: "unreadable",
        b"[1]": "unreadable",
        body("nan", "NaN"): "unreadable",
        body("surrogate", '"\\ud800"'): "unreadable",
        body("nul\0"): "unreadable",
        body(1.5): "unreadable",
        body("x" * 256): "unreadable",
        body("deep", "[" * 100_000 + "]" * 100_000): "unreadable",
        body("deep and long", "[" * 70 + " " * 9000 + "]" * 70): "unreadable",
        body("large", '"' + "x" * wire.MAX_BODY_BYTES + '"'): "unreadable",
        b'{"id": "no package"}': "unreadable",
        b'{"id": "list", "package": "note", "parameters": [1]}': "unreadable",
        b'{"id": "params", "package": "note", "params": {"n": 1}}': "unreadable",
        body(None): "no_id",
        body("text", '"many"'): "invalid_parameters",
        body("nul", '"\\u0000"'): "invalid_parameters",
        body("vast", "1e999999999"): "invalid_parameters",
        body("taken", "2"): "id_conflict",
    }
    exact = {"long": "9" * 5000, "fine": "0." + "0" * 40 + "1", "wide": str(2**64 + 1)}
    await shop.run("note", {"n": 1}, id="taken")
    good = [body(name, number) for name, number in exact.items()]
    good += [b"\xef\xbb\xbf" + body("marked"), body(10**30)]
    messages = [(content, {}) for content in (*hopeless, *good)]
    await send_with_pika(shop, [*messages, (body(None), {"message_id": "from property"})])
    await shop.burst()

    assert dict(await shop.db.fetch("SELECT body, reason FROM enlist.dead_letters")) == hopeless
    ones = dict.fromkeys(["taken", "marked", str(10**30), "from property"], "1")
    assert dict(await shop.db.fetch("SELECT id, n::text FROM notes")) == exact | ones

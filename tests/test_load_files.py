"""Files as people save them, loaded into a real PostgreSQL."""

import csv
import gzip
import io
import random
import threading
import tracemalloc
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import anyio
import asyncpg
import pytest

from enlist.delimited.loader import load_file
from enlist.delimited.options import LoadOptions
from enlist.delimited.source import BLOCK, MAX_ROW, Source
from enlist.errors import TaskError

SALES = "id int, full_name text, amount numeric(12, 2), sold_on date"
CLEAN = "id,full_name,amount,sold_on\n1,Zoë,1234.50,2026-03-25\n2,007,-0.25,2026-04-03\n"
ROWS = [
    (1, "Zoë", Decimal("1234.50"), date(2026, 3, 25)),
    (2, "007", Decimal("-0.25"), date(2026, 4, 3)),
]
# Enough rows of a few characters each to fill several blocks.
MANY = BLOCK // 2


@pytest.fixture
async def load(db, tmp_path):
    """Load `content` into a new table `t` and give its rows, sorted. A failure leaves none."""

    async def run(table, content, progress=lambda done, total: None, **options):
        path = tmp_path / "file.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        await db.execute(f"DROP TABLE IF EXISTS t, bad; CREATE TABLE t ({table})")
        await db.execute("BEGIN")
        try:
            count = await load_file(db, path, "t", LoadOptions(**options), progress)
        except BaseException:
            with anyio.fail_after(30, shield=True):
                assert await db.fetchval("SELECT count(*) FROM t") == 0
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await db.execute("COMMIT")
        rows = [tuple(row) for row in await db.fetch("SELECT * FROM t ORDER BY t")]
        assert count == len(rows)
        return rows

    return run


@pytest.fixture
def refusal(load):
    async def run(*arguments, **options):
        with pytest.raises(TaskError) as raised:
            await load(*arguments, **options)
        return str(raised.value)

    return run


def column_of(cells, delimiter=";"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("n", "v"), *enumerate(cells)])
    return text.getvalue()


FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark before a quote": "\ufeff" + CLEAN.replace("id", '"id"'),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after separators": CLEAN.replace(",", ", ").replace("Zoë", '"Zoë"'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "all quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "empty rows": "\n" + CLEAN.replace("\n", '\n\n,,,\n  \n"","","",""\n,\n'),
    "title rows": 'sep=,\nSales; all shops,,,\nAmount,in "EUR"\n\n' + CLEAN,
    "header in words": CLEAN.replace("id,full_name", "ID ,Full Name").replace("sold_on", "SoldOn"),
    "another order": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.split("\n")),
    "German": "id;full_name;amount;sold_on\n1;Zoë;1.234,5;25.03.2026\n2;007;-0,25;03.04.2026\n",
    "American": 'id,full_name,amount,sold_on\n1,Zoë,"1,234.50",3/25/2026\n2,007,-.25,4/3/2026\n',
}


async def test_every_form_of_a_file_gives_the_same_rows_also_gzipped(load):
    for name, text in FORMS.items():
        assert await load(SALES, text) == ROWS, name
        assert await load(SALES, gzip.compress(text.encode())) == ROWS, name


READINGS = [
    ("text", ["007", " a ", "NULL", "\\N", "1,5", ""], ["007", " a ", "NULL", "\\N", "1,5", None]),
    ("text", ["a;b", 'say "hi"', "a\nb", "a\r\nb"], ["a;b", 'say "hi"', "a\nb", "a\r\nb"]),
    ("int", ["1,234", "12", "", " 7 ", "5.0"], ["1234", "12", None, "7", "5"]),
    ("int", ["1.234", "1.000.000"], ["1234", "1000000"]),
    ("int", ["12.0", "100.0", "1,000.0"], ["12", "100", "1000"]),
    ("bigint", ["1e+05", "9007199254740993"], ["100000", "9007199254740993"]),
    ("numeric", ["1,234", "0,5"], ["1.234", "0.5"]),
    ("numeric", ["1,234", "0.5"], ["1234", "0.5"]),
    ("numeric", ["1.234", "0.125"], ["1.234", "0.125"]),
    ("numeric", ["1\u00a0234,50", "1 000", "1'000,5"], ["1234.50", "1000", "1000.5"]),
    ("numeric", ["(5.25)", "5.25-", "\u22125.25", "+1"], ["-5.25", "-5.25", "-5.25", "1"]),
    ("numeric(4, 2)", ["1.5000", "2E-2"], ["1.50", "0.02"]),
    ("float8", ["1,5e3", "NaN", "-inf"], ["1500", "NaN", "-Infinity"]),
    ("date", ["03/04/2026", "25/03/2026"], ["2026-04-03", "2026-03-25"]),
    ("date", ["03/04/2026", "3/25/2026"], ["2026-03-04", "2026-03-25"]),
    ("date", ["3/3/2026", "2026/4/3", "20260403"], ["2026-03-03", "2026-04-03", "2026-04-03"]),
    ("date", ["3 Apr 2026", "03-APR-2026", "April 3, 2026"], ["2026-04-03"] * 3),
    ("date", ["2026-04-03 00:00:00.000", "infinity"], ["2026-04-03", "infinity"]),
    ("timestamp", ["3/25/2026 2:30 pm", "2026-03-25T14:30"], ["2026-03-25 14:30:00"] * 2),
    ("timestamp", ["25.03.2026 14:30:00,1234560"], ["2026-03-25 14:30:00.123456"]),
    ("time", ["9:05", "12:00:01 AM"], ["09:05:00", "00:00:01"]),
    ("bool", ["TRUE", "no", " ", " t "], ["true", "false", None, "true"]),
    ("uuid", [f" {UUID(int=1)} "], [str(UUID(int=1))]),
    ("jsonb", ['{"a": [1, 2]}'], ['{"a": [1, 2]}']),
]


async def test_the_type_of_a_column_says_how_its_cells_are_read(db, load):
    for kind, cells, expected in READINGS:
        await load(f"n int, v {kind}", column_of(cells))
        assert await db.fetchval("SELECT array_agg(v::text ORDER BY n) FROM t") == expected, cells


async def test_a_time_zone_is_kept_and_the_sessions_date_style_is_ignored(db, load):
    await db.execute("SET DateStyle = 'SQL, MDY'")
    rows = await load(
        "n int, v timestamptz", column_of(["03.04.2026 14:30+02:00"]), date_order="dmy"
    )
    assert rows == [(0, datetime(2026, 4, 3, 12, 30, tzinfo=UTC))]


BAD_CELLS = [
    ("int", "n/a", "not a number"),
    ("int", "1.5", "rounded"),
    ("int", "1,23,4", "not a number"),
    ("int", "3000000000", "out of range"),
    ("bigint", "1.23457E+15", "spreadsheet"),
    ("numeric(8, 2)", "0.125", "rounded"),
    ("price", "0.125", "rounded"),
    ("numeric(3, 1)", "1000", "overflow"),
    ("date", "31.02.2026", "not a date"),
    ("date", "2026-02-30", "out of range"),
    ("date", "25.03.26", "four-digit year"),
    ("date", "today", "not a date"),
    ("date", "2026-03-25 14:30", "time of day"),
    ("timestamp", "2026-03-25 14:30+02", "time zone"),
    ("timestamp(0)", "2026-03-25 14:30:00.5", "rounded"),
    ("timestamp", "2026-03-25 14:30:00.1234567", "rounded"),
    ("time", "23:59:60", "not a time"),
    ("varchar(3)", "abc  ", "longer than"),
    ("bool", "maybe", "invalid input"),
    ("tsvector", "a:", "syntax error"),
    ("int CHECK (v > 0)", "-1", "check constraint"),
    ("int REFERENCES parent", "5", "foreign key"),
]


async def test_a_bad_cell_fails_with_its_line_column_and_value(db, refusal):
    await db.execute(
        "CREATE DOMAIN price AS numeric(8, 2); CREATE TABLE parent (v int PRIMARY KEY)"
    )
    for kind, cell, reason in BAD_CELLS:
        message = await refusal(f"n text, v {kind}", f'Title\nn;v\n"two\nlines";\n\nx;{cell}\ny;\n')
        assert f'file.csv: line 6, column "v", value "{cell}": ' in message
        assert reason in message


@pytest.mark.parametrize("last", ["x", "3000000000"])
async def test_lines_are_counted_across_blocks(refusal, last):
    text = "a,b\r\n" + '"x\ny",1\r\n' * MANY + f"z,{last}\r\n"
    assert f'line {2 * MANY + 2}, column "b"' in await refusal("a text, b int", text)


async def test_a_value_cannot_steer_the_terminal_or_flood_it(refusal):
    message = await refusal("a bool", "a\n\x1b[2J" + "x" * 10_000)
    assert "\\x1b[2J" in message
    assert message.isprintable()
    assert len(message) < 1500


@pytest.mark.parametrize(
    ("kind", "cell", "key", "settled"),
    [
        ("date", "03/04/2026", "date_order", {"dmy": date(2026, 4, 3), "mdy": date(2026, 3, 4)}),
        ("numeric", "1,234", "decimal", {".": 1234, ",": Decimal("1.234")}),
        ("numeric", "1.234", "decimal", {",": 1234, ".": Decimal("1.234")}),
        ("int", "1,000", "decimal", {".": 1000, ",": 1}),
        ("int", "1.234", "decimal", {",": 1234}),
    ],
)
async def test_an_open_column_fails_until_a_key_settles_it(load, refusal, kind, cell, key, settled):
    table, text = f"n int, v {kind}", column_of([cell], ",")
    message = await refusal(table, text, rejects="bad")
    assert 'column "v"' in message
    assert f'Set "{key}"' in message
    for choice, value in settled.items():
        assert await load(table, text, **{key: choice}) == [(0, value)]


async def test_the_last_line_can_decide_for_the_whole_column(load):
    text = "d;x\n" + "03/04/2026;1.234\n" * MANY + "3/25/2026;0,5\n"
    rows = await load("d date, x numeric", gzip.compress(text.encode()))
    assert rows == [(date(2026, 3, 4), 1234)] * MANY + [(date(2026, 3, 25), Decimal("0.5"))]


async def test_a_column_that_contradicts_itself_fails_unless_a_key_says_which_is_bad(load, refusal):
    text = "d\n3/25/2026\n" + "03/04/2026\n" * MANY + "25/03/2026\n"
    message = await refusal("d date", text, rejects="bad")
    assert f"line {MANY + 3}" in message
    assert 'contradicts "3/25/2026" on line 2. Set "date_order"' in message
    rows = await load("d date", text, rejects="bad", date_order="dmy")
    assert rows == [(date(2026, 3, 25),)] + [(date(2026, 4, 3),)] * MANY


FAULTS = [
    ("", {}, "the file is empty"),
    (CLEAN.replace("amount", "amuont"), {}, 'no column "amuont". Did you mean "amount"?'),
    (CLEAN.replace("amount", "ID"), {}, 'two columns of the file fill "id"'),
    (CLEAN.partition("\n")[2], {}, "rows names a column"),
    ("3,Al,1,2026-01-01\n" + CLEAN, {}, "line 1: a row of data stands above the header"),
    (CLEAN + "3,Lee, Al,,\n", {}, "line 4: the row has 5 cells, not 4"),
    (CLEAN + "3,Al\n", {}, "line 4: the row has 2 cells, not 4"),
    ("id,\n1,\n2,x\n", {}, "line 3: cell 2 has no header"),
    (CLEAN + '3,"Al,,\n4,Bo,,\n', {}, "line 4: a quoted cell is not closed"),
    (CLEAN + '3,"Al,,\n4,"Bo",,\n', {}, "line 4: a quoted cell is not closed"),
    (CLEAN + "3,A\0l,,\n", {}, 'line 4, column "full_name", value "A\\x00l": holds a NUL'),
    (CLEAN.encode("cp1252"), {}, 'Set "encoding"'),
    (CLEAN.encode("utf-16"), {}, 'Set "encoding"'),
    (b"PK\x03\x04\x14\x00\xff", {}, "Save the sheet as CSV"),
    (gzip.compress(CLEAN.encode())[:-5], {}, "cut short"),
    (CLEAN, {"columns": ["full_name", "id", "amount", "sold_on"]}, "the header differs"),
    (CLEAN, {"columns": ["full_name"]}, "the header differs"),
    (CLEAN, {"columns": {"Nr": "id"}}, '"Nr", which the header lacks'),
    ("1,2;3\n", {"columns": ["id", "amount"]}, 'set "delimiter"'),
    (CLEAN, {"rejects": "t"}, "lacks the columns file, line"),
]


async def test_a_fault_of_the_file_is_named(refusal):
    for content, options, expected in FAULTS:
        assert expected in await refusal(SALES, content, **options)


async def test_text_that_was_sorted_above_its_header_is_not_taken_for_a_title(load, refusal):
    table, text = "name text, city text", "name,city\nZoe,Oslo\n"
    assert "line 1: a row of data stands above" in await refusal(table, "Al,Rome\n" + text)
    for title in ("Staff,\n", "Exported by,Al\n\n"):
        assert await load(table, title + text) == [("Zoe", "Oslo")]


async def test_a_missing_file_or_table_is_named(db, tmp_path):
    await db.execute("CREATE TABLE t (a int); BEGIN")
    for name, table, expected in [
        ("absent.csv", "t", "No such file"),
        (".", "t", "not a regular file"),
        ("absent.csv", "u", 'no table "u"'),
        ("absent.csv", "t; DROP TABLE t", "invalid name|no table"),
    ]:
        with pytest.raises(TaskError, match=expected):
            await load_file(db, tmp_path / name, table, LoadOptions(), print)


async def test_keys_describe_a_file_that_does_not_describe_itself(load):
    names, body = ["id", "full_name", "amount", "sold_on"], CLEAN.partition("\n")[2]
    assert await load(SALES, "\ufeff" + body, columns=names) == ROWS
    assert await load(SALES, "Title\n" + CLEAN, columns=names) == ROWS
    assert await load(SALES, body.replace("\n", ",x\n"), columns=[*names, None]) == ROWS
    renamed = CLEAN.replace("id", "Nr").replace("\n", ",note\n")
    assert await load(SALES, renamed, columns={"Nr": "id", "note": None}) == ROWS
    assert await load(SALES, CLEAN.replace(",", " "), delimiter=" ") == ROWS
    for encoding in ("cp1252", "utf-16"):
        assert await load(SALES, CLEAN.encode(encoding), encoding=encoding) == ROWS


async def test_a_column_that_the_file_lacks_gets_its_default(load, refusal):
    assert await load("id serial, a int, b text DEFAULT 'x'", "a\n5\n") == [(1, 5, "x")]
    assert 'lacks "b"' in await refusal("a int, b text NOT NULL", "a\n5\n")


async def test_a_file_of_one_column_has_no_separator_and_no_end_marker(load):
    assert set(await load("a text", "a\nx,y\n\\.\nz\n")) == {("x,y",), ("\\.",), ("z",)}


async def test_names_are_read_as_in_sql(db, tmp_path):
    await db.execute('CREATE SCHEMA "S 1"; CREATE TABLE "S 1"."a""b" ("Net %" int); BEGIN')
    (path := tmp_path / "a.csv").write_text("net %\n1\nx\n")
    assert await load_file(db, path, '"S 1"."a""b"', LoadOptions(rejects='"S 1".Bad'), print) == 1
    assert await db.fetchval('SELECT value FROM "S 1".bad') == "x"


async def test_bad_rows_go_to_rejects_whoever_refuses_them(db, load, refusal, tmp_path):
    table = "id int PRIMARY KEY, name text NOT NULL"
    good = [(n, "a") for n in range(MANY)]
    text = "id,name\nx,b\n" + "".join(f"{n},a\n" for n, _ in good) + '7,"c\nd"\n-1,\n-2\n-3,\0\n'
    assert await load(table, text, rejects="bad", max_rejects=5) == good
    rejected = await db.fetch("SELECT * FROM bad ORDER BY line")
    assert [(r["line"], r["column_name"], r["value"], r["record"]) for r in rejected] == [
        (2, "id", "x", "x,b"),
        (MANY + 3, "id", "7", '7,"c\nd"'),
        (MANY + 5, "name", None, "-1,"),
        (MANY + 6, None, None, "-2"),
        (MANY + 7, "name", "\ufffd", "-3,\ufffd"),
    ]
    assert "duplicate key" in rejected[1]["reason"]
    assert rejected[0]["file"] == str(tmp_path / "file.csv")
    assert '"max_rejects" allows (4)' in await refusal(table, text, rejects="bad", max_rejects=4)
    assert await db.fetchval("SELECT to_regclass('bad')") is None


async def test_refused_rows_cost_the_server_a_bounded_number_of_tries_each(db, load):
    table = "try serial, a int CHECK (a % 100 > 0)"
    text = "a\n" + "".join(f"{n}\n" for n in range(1, 20_000))
    assert len(await load(table, text, rejects="bad")) == 19_800
    assert await db.fetchval("SELECT count(*) FROM bad") == 199
    assert await db.fetchval("SELECT last_value FROM t_try_seq") < 5 * 20_000


async def test_a_row_may_refer_to_a_later_one_and_is_never_rejected_for_that(load, refusal):
    table = "id int PRIMARY KEY, boss int REFERENCES t"
    text = "id,boss\n" + "".join(f"{n},{MANY - 1}\n" for n in range(MANY))
    assert len(await load(table, text, rejects="bad")) == MANY
    assert "(boss)=(-5)" in await refusal(table, text + "-1,-5\n", rejects="bad")


async def test_a_conflict_between_transactions_is_not_blamed_on_the_file(db, load):
    await db.execute("""
        CREATE FUNCTION clash(int) RETURNS bool LANGUAGE plpgsql
        AS 'BEGIN RAISE serialization_failure; END'
    """)
    with pytest.raises(asyncpg.SerializationError):
        await load("a int CHECK (clash(a))", "a\n1\n", rejects="bad")


async def test_a_row_at_the_limit_loads(load):
    assert await load("a text", "a\n" + "x" * (MAX_ROW - 1) + "\n") == [("x" * (MAX_ROW - 1),)]


@pytest.mark.parametrize(
    ("start", "filler", "line"),
    [("", "x", 1), ("a\n1\n", "x", 3), ('a\n1\n"', "x" * 63 + "\n", 3), ('a\n"', "\n", 2)],
)
async def test_a_row_past_the_limit_is_refused_without_reading_it_all(refusal, start, filler, line):
    endless = gzip.compress(filler.encode() * (MAX_ROW // len(filler))) * 3
    message = await refusal("a text", gzip.compress(start.encode()) + endless + b"never reached")
    assert f"line {line}: the row is longer than the limit of 1,048,576 characters" in message


async def test_memory_does_not_hold_the_file(db, tmp_path):
    (path := tmp_path / "big.csv").write_text("a;b\n" + f"1,5;{'x' * 1000}\n" * 20_000)
    await db.execute("CREATE TABLE t (a numeric, b text); BEGIN")
    tracemalloc.start()
    try:
        assert await load_file(db, path, "t", LoadOptions(), lambda *_: None) == 20_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


async def test_progress_rises_to_the_size_of_the_file(load):
    text, seen = "a\n" + "1234567\n" * MANY, []
    await load("a int", text, progress=lambda done, total: seen.append((done, total)))
    assert seen == sorted(seen)
    assert len(set(seen)) > 3
    assert seen[-1] == (len(text), len(text))


async def test_a_file_that_changes_during_the_load_is_refused(refusal, tmp_path):
    def cut_short(done, total):
        (tmp_path / "file.csv").write_text("a\n1\n")

    assert "changed during the load" in await refusal("a text", "a\n1\n2\n", progress=cut_short)


@pytest.mark.parametrize("first", ["2026-01-01", "2026-02-30", "03/04/2026"])
async def test_a_load_reads_off_the_loop_and_stops_when_cancelled(load, monkeypatch, first):
    """While it streams, after the server has refused a row, and while it looks ahead."""
    read, threads = Source.read, []

    def counted(source, size=BLOCK):
        threads.append(threading.current_thread())
        if len(threads) == 20:
            anyio.from_thread.run_sync(scope.cancel)
        return read(source, size)

    monkeypatch.setattr(Source, "read", counted)
    with anyio.CancelScope() as scope:
        await load("d date", f"d\n{first}\n" + "2026-01-01\n" * 10 * MANY)
    assert scope.cancelled_caught
    assert len(threads) == 20
    assert threading.current_thread() not in threads


def random_column(rng, size):
    """A type, its values, and how a person might write one. One value settles the reading."""
    point, group = rng.choice([(".", ""), (".", ","), (",", "."), (",", "\u00a0"), (",", "")])
    day = rng.choice(["{0:%Y-%m-%d}", "{0:%d.%m.%Y}", "{0.month}/{0.day}/{0.year}", "{0:%d %b %Y}"])
    clock = rng.choice([" {0:%H:%M:%S}", " {0:%I:%M:%S %p}"])
    letters = rng.choice(["abc 07", "ab,;\t\"'\\.\n\r é語😀"])
    start = datetime(1999, 12, 31)

    def number(value):
        return f"{value:,}".translate({ord("."): point, ord(","): group})

    def text():
        return "".join(rng.choices(letters, k=rng.randint(1, 8)))

    def moment():
        return start + timedelta(seconds=rng.randrange(10**9))

    def whole():
        return rng.randint(-(10 ** rng.randint(1, 8)), 10 ** rng.randint(1, 8))

    kind, make, write, decider = rng.choice(
        [
            ("text", text, str, "007"),
            ("bigint", whole, number, 10**6),
            ("numeric(12, 3)", lambda: Decimal(whole()).scaleb(-3), number, Decimal("0.5")),
            ("date", lambda: moment().date(), day.format, start.date()),
            ("timestamp", moment, (day + clock).format, start),
        ]
    )
    values = [make() if rng.random() < 0.9 else None for _ in range(size)]
    values[rng.randrange(size)] = decider
    return kind, values, ["" if value is None else write(value) for value in values]


@pytest.mark.parametrize("seed", range(4))
async def test_random_tables_in_random_forms_read_back_the_same(load, seed):
    rng = random.Random(seed)
    for turn in range(30):
        size = rng.choice([1, 3, 20, 20, 5000])
        columns = [random_column(rng, size) for _ in range(rng.randint(1, 5))]
        columns.insert(0, ("int", range(size), list(map(str, range(size)))))
        names = [f"col_{n}" for n in range(len(columns))]
        spell = rng.choice([str, str.upper, lambda name: name.replace("_", " ").title()])
        written = [[spell(name), *cells] for name, (*_, cells) in zip(names, columns, strict=True)]
        rng.shuffle(written)
        rows = [["Report, 2026"], []] * rng.randint(0, 1) + list(zip(*written, strict=True))
        for _ in range(rng.randint(0, 2)):
            rows.insert(rng.randint(0, len(rows)), [""] * rng.choice([0, len(columns)]))
        text = io.StringIO()
        delimiter, quoting = rng.choice(",;\t"), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        end = rng.choice(["\n", "\r\n"])
        for row in rows:
            # The writer quotes a line break only if it is part of the writer's own line end.
            csv.writer(text, delimiter=delimiter, quoting=quoting).writerow(row)
            text.seek(text.tell() - 2)
            text.write(end)
            text.truncate()
        content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"]))
        table = ", ".join(f"{name} {kind}" for name, (kind, *_) in zip(names, columns, strict=True))
        loaded = await load(table, rng.choice([bytes, gzip.compress])(content))
        assert loaded == list(zip(*(values for _, values, _ in columns), strict=True)), turn

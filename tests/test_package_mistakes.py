"""Every mistake that shows without running is refused at load, with file, line and cure."""

import copy
import json
import re
import textwrap

import jsonschema
import pytest
from ruamel.yaml import YAML

import enlist.tasks  # noqa: F401 (registers the kinds of task)
from enlist.errors import PackageError
from enlist.model.catalog import load_catalog
from enlist.model.outline import outline
from enlist.model.schema import json_schema
from tests.project import REPOSITORY

CHILD = "parameters: {n: int}\nreturns: n\ntasks: [sql: SELECT 1]\n"

# Each line that must be reported ends in "#!" and a part of the message. No other line may be.
FILES = {
    "keys": """
        parameter: {sku: int}  #! unknown key "parameter". Did you mean "parameters"?
        name: p  #! its name is its file's
        retry: {atempts: 3}  #! Did you mean "attempts"?
        task:  #! Did you mean "tasks"?
          - name: a
            sqll: SELECT :sku  #! task "a": unknown key "sqll". Did you mean "sql"?
            intoo: [n]  #! Did you mean "into"?
          - sql: SELECT :n
            sql: SELECT 2  #! already on line 8
            zzz: 1  #! The keys here are: name,
          - sql: SELECT 1
            when:  #! "when" is empty
          - name: idle  #! does nothing. Give it one of these keys
          - sql: SELECT 1
            reject: no  #! has both "sql" and "reject". Make two tasks
          - just text  #! a task is a mapping
          - {after: [a, idle], sql: SELECT 1}
    """,
    "values": """
        isolation: chaos  #! PostgreSQL has no level without rollback
        timeout: 30  #! must be a duration with its unit
        checkpoints: allways  #! Did you mean "always"?
        parameters:
          fine: int
          a: string  #! Did you mean "text"?
          b: {type: int, default: x}  #! has a default that must be a number
          c: {type: int, defalt: 1}  #! Did you mean "default"?
          d:  #! needs a type
          job_id: int  #! is built in
        tasks:
          - sql: SELECT :fine, :a, :b, :c
            parallel: true  #! unknown key "parallel"
          - name: a/b  #! no "/" or "#"
            sql: SELECT 1
            into: [x, ":y"]  #! without : or $
          - sql: SELECT :x, :y
            after: a/b
            disabled: maybe  #! must be true or false
          - tasks: []  #! at least one item
          - foreach: {a: b}  #! "foreach" must be
            tasks:
              - sql: SELECT :item
              - sql: SELECT :nowhere  #! uses :nowhere
          - foreach: fine  #! write "foreach: $name"
            tasks: [sql: SELECT :item]
    """,
    "variables": """
        parameters: {quantity: int}
        variables: {quantity: int}  #! as a parameter and a variable
        returns: totl  #! Did you mean "total"?
        tasks:
          - sql: SELECT :quantty  #! Did you mean :quantity? If not, declare it
          - sql: SELECT :total  #! nor a variable written above
          - set: {total: "1", next: ":total + 1"}
          - set: {early: ":late", late: "1", last: "2"}  #! uses :late
          - {foreach: [1], as: turn, tasks: [reject: "${turn}"]}
          - reject: no ${turn}  #! this task uses $turn
          - foreach: [1]
            tasks:
              - set: {item: "2"}  #! a loop's item
          - when: :quantity > 1  #! must be put in quotes
            sql: SELECT 1
          - package: child
            with:
              n: :quantity  #! a variable is written $quantity
    """,
    "a variable without its braces": """
        parameters: {n: {type: int, default: 1}}
        consume: {queue: q, id: paid-$body.id}  #! Write ${body.id}, or $$ for a dollar sign
        tasks:
          - {submit: p, id: order-$n}  #! "id" has $n inside a text
          - publish: {routing_key: orders.$n, body: 1}  #! Write ${n}
          - {submit: p, id: $n}
          - {submit: p, id: "$$n-${n}-5$"}
    """,
    "sql": """
        tasks:
          - sql: SELECT 1; /* now */ commit  #! may not use COMMIT
          - sql: SAVEPOINT a; ROLLBACK TO a; SELECT 'commit'
          - sql: SELECT $1  #! In SQL, write :name
          - sql: SELECT 'open  #! never closes it
          - sql: "-- nothing"  #! holds no SQL
          - sql: >  #! would swallow the next line
              DELETE FROM orders -- only the old ones
              WHERE is_old
          - sql: >
              SELECT 1 /* this comment
              ends */ -- and this is last
          - set: {n: 1; SELECT 2}  #! without a semicolon
          - sql_file: absent.sql  #! cannot be read
          - sql_file: .  #! is not an ordinary file
          - {sql: SELECT :n, connection: hom}  #! Did you mean "home"?
          - {sql: SELECT 1, connection: sales}  #! set ENLIST_CONNECTION_SALES
    """,
    "transactions": """
        tasks:
          - name: a
            sql: SELECT 1
            checkpoint: true  #! joins its parent's transaction, so it can have no checkpoint
            continue_on_error: true  #! which its failure dooms
            autocommit: true  #! "autocommit" inside a transaction
          - {name: b, sql: SELECT 1}
          - sql: SELECT 1
            after: {b: failure}  #! in the transaction which that failure dooms
          - transaction: not_supported
            after: {b: failure}
            tasks:
              - {sql: SELECT 1, transaction: required, checkpoint: false}  #! always checkpointed
              - {sql: SELECT 1, continue_on_error: true, fail_package: true}  #! Keep one
        on_error:
          - {sql: SELECT 1, checkpoint: true}  #! never checkpointed
    """,
    "a misspelt option": """
        tasks:
          - {name: a, sql: SELECT 1}
          - sql: VACUUM
            autocommit: true
            after: {a: failure}
            transaction: not_suported  #! Did you mean "not_supported"?
    """,
    "edges": """
        tasks:
          - {name: a, sql: SELECT 1, after: c}  #! in the cycle a -> b -> c -> a
          - {name: b, sql: SELECT 1}
          - name: c
            tasks:
              - {name: load, sql: SELECT 1}
              - {name: load, sql: SELECT 1}  #! has the name of the task on line 6
              - {sql: SELECT 1, after: lod}  #! Did you mean "load"?
              - {sql: SELECT 1, after: {load: done}}  #! must be "success", "failure" or
    """,
    "calls": """
        tasks:
          - package: chil  #! Did you mean "child"?
          - package: child  #! must give "child" its parameter "n"
          - {package: child, with: {n: x}}  #! must be a number
          - {package: child, with: {n: 1, m: 2}}  #! which "child" does not take
          - {package: child, with: {n: 1}, into: {a: b}}  #! does not return
          - {package: child, with: [n]}  #! must be a mapping
          - package: p  #! in a circle: p -> p
    """,
    "tabs": "tasks:\n\t- sql: SELECT 1  #! takes no tabs",
    "a pasted space": "timeout:\xa01h  #! no-break space\ntasks: []",
    "two documents": "tasks: []\n---\ntasks: []  #! holds one package",
    "no mapping": "- sql: SELECT 1  #! a package is a mapping",
    "no tasks": 'description: x  #! "tasks" is missing',
    "tags": "tasks: !!python/object:os.system []  #! must be put in quotes",
}


@pytest.fixture
def load(tmp_path):
    def loaded(text, **others):
        for name, written in {"p": text, "child": CHILD, **others}.items():
            data = written if isinstance(written, bytes) else written.encode()
            (tmp_path / f"{name}.yaml").write_bytes(data)
        return load_catalog(tmp_path, ["home"])

    return loaded


def mistakes(load, text, **others):
    with pytest.raises(PackageError) as raised:
        load(text, **others)
    return [re.sub(r"^.*/(?=\w+\.yaml:)", "", mistake) for mistake in raised.value.mistakes]


@pytest.mark.parametrize("name", FILES)
def test_all_of_a_files_mistakes_are_told_at_once_and_no_others(load, name):
    lines = [line.split("  #! ") for line in textwrap.dedent(FILES[name]).strip().splitlines()]
    found = mistakes(load, "\n".join(line[0] for line in lines))
    expected = [(n, line[1]) for n, line in enumerate(lines, 1) if line[1:]]
    assert [m.split(": ")[0] for m in found] == [f"p.yaml:{n}" for n, _ in expected], "\n".join(
        found
    )
    for mistake, (_, part) in zip(found, expected, strict=True):
        assert part in mistake


def test_a_childs_mistake_is_told_once_and_never_blamed_on_its_callers(load):
    call = "tasks: [{package: child, with: {n: 1}, into: n}]"
    [mistake] = mistakes(load, call, q=call, child=CHILD.replace("int", "integer"))
    assert mistake.startswith("child.yaml:1: ")
    apart = "transaction: supported\ntasks: [{sql: SELECT 1, checkpoint: true}]"
    [mistake] = mistakes(load, "tasks: [package: child]", q="tasks: [package: child]", child=apart)
    assert mistake.endswith('(as called by "p")')


def test_a_scalar_is_read_by_its_declared_type(load):
    declared = {"a": ("text", "010"), "b": ("text", "no"), "c": ("decimal", "19.90")}
    keys = ", ".join(f"{n}: {{type: {t}, default: {v}}}" for n, (t, v) in declared.items())
    bound = load(f"parameters: {{{keys}}}\ntasks: [sql: SELECT 1]")["p"].package.bind({})
    assert {name: (kind, str(value)) for name, (kind, value) in bound.items()} == declared


def test_a_file_saved_on_windows_loads_alike_or_names_its_encoding(load):
    text = "tasks:\n  - sql: |\n      SELECT 'é' -- one\n      , 2\n"
    clean = outline(load(text)["p"].root)
    assert outline(load(text.replace("\n", "\r\n").encode("utf-8-sig"))["p"].root) == clean
    for encoding in ("utf-16", "cp1252"):
        assert "Save it as UTF-8" in mistakes(load, text.encode(encoding))[0]


def nested(levels):
    return "tasks: [" * levels + "sql: SELECT 1" + "]" * levels


def test_input_past_a_limit_is_refused(load):
    doubling = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    for text, limit in {
        "#" * 2**20 + "\n": "larger than 1 MiB",
        "[" * 100_000: "nested more than 64 deep",
        nested(33): "nested more than 64 deep",
        "a0: &a0 x\n" + doubling: "more than 100,000 values",
        f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 60}]": "more than 100,000 values",
        "tasks: &a [*a]": "names no finished &anchor",
    }.items():
        [mistake] = mistakes(load, text)
        assert limit in mistake
    assert load(nested(31))


@pytest.mark.parametrize(("levels", "calls"), [(17, 1), (5, 10)])
def test_packages_that_call_too_deep_or_too_wide_are_refused(load, levels, calls):
    files = {f"c{n}": f"tasks: [{f'package: c{n + 1}, ' * calls}]" for n in range(levels)}
    found = mistakes(load, nested(1), **files, **{f"c{levels}": nested(1)})
    assert found[0].startswith("c0.yaml:1: ")
    assert all("more than 20,000 tasks or 32 levels" in mistake for mistake in found)


async def test_check_reports_mistakes_as_bad_input_and_prints_the_schema(project):
    path = project.write("p", "tasks:\n  - sql: SELECT :a\n  - sql: COMMIT\n")
    refused = await project.enlist("check", path, expect=2)
    assert re.findall(r"p\.yaml:(\d+): ", refused.err) == ["2", "3"]
    assert json.loads((await project.enlist("check", "--schema")).out) == json_schema()


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(schema := json_schema())
    return jsonschema.Draft202012Validator(schema)


def test_the_schema_accepts_every_package_in_the_repository(validator):
    texts = [path.read_text() for path in (REPOSITORY / "definitions").rglob("*.yaml")]
    for page in ("packages", "coming-from"):
        text = (REPOSITORY / "docs" / f"{page}.md").read_text()
        texts += re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    assert len(texts) > 8
    for text in texts:
        validator.validate(YAML(typ="safe").load(text))


def test_the_schema_rejects_wrong_packages(validator):
    right = {"parameters": {"n": "int"}, "tasks": [{"tasks": [{"sql": "SELECT 1"}]}]}
    assert validator.is_valid(right)
    for keys in (
        {"name": "p"},
        {"tasks": []},
        {"isolation": "chaos"},
        {"timeout": 30},
        {"parameters": {"n": "string"}},
        {"retry": {"attempts": "many"}},
    ):
        assert not validator.is_valid(right | keys), keys
    for keys in ({"sqll": "x"}, {"reject": "no"}, {"after": {"a": "done"}}, {"timeout": "soon"}):
        wrong = copy.deepcopy(right)
        wrong["tasks"][0]["tasks"][0] |= keys
        assert not validator.is_valid(wrong), keys

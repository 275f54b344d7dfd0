"""Compiles a package of plain SQL to a procedure that runs many jobs in one round trip.

Each job claims its receipt and commits by itself, synchronously. Statements are rendered by
`binding`, as on the ordinary path. Wherever the two could differ, the package is not compiled,
or the procedure raises and the job is left to the ordinary path.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import asyncpg

from enlist import sql
from enlist.job import MAX_BODY_BYTES, MAX_ID_BYTES
from enlist.model import templates
from enlist.model.plan import Node, Plan
from enlist.settings import HOME
from enlist.store import outbox, receipts
from enlist.store.sessions import RESET_BUT_LOCKS, UNLOCK, Session
from enlist.transactions.binding import Binding, as_iso, bind
from enlist.transactions.casts import sent_as
from enlist.values import Type, Typed

BUDGET_SECONDS = 0.1  # after which the procedure starts no further job
SHORTEST_TIMEOUT = 2.0  # a batch is cut off before any such timeout could pass

# These would tell that the statement runs inside a CALL.
_TELLTALES = {"statement_timestamp", "current_query", "pg_stat_activity"}
# The types that PostgreSQL and Python write alike in JSON.
_PLAIN_IN_JSON = ("int", "decimal", "text", "bool", "uuid", "date")


class Unfit(Exception):
    """The package stays on the ordinary path. The text says what in it is the reason."""


@dataclass
class Slot:
    name: str
    type: Type
    is_certain: bool = True  # False if its type depends on whether a task was skipped


@dataclass
class Procedure:
    """What a task's `compile` writes to."""

    session: Session
    plan: Plan
    queue_of: Callable[[str], str]
    slots: dict[str, Slot] = field(default_factory=dict)
    declarations: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    conditions: int = 0
    sends: bool = False
    node: Node = field(init=False)

    def declare(self, kind: Type, value: str = "NULL") -> Slot:
        """A variable that starts each job as `value`."""
        if not isinstance(kind, str) or kind.endswith("[]"):
            raise Unfit("a list")
        name = f"enlist_v{len(self.declarations)}"
        self.declarations.append(f"{name} {sent_as(kind)} := {value};")
        return Slot(name, kind)

    def read(self, name: str) -> Slot:
        if name not in self.slots or not self.slots[name].is_certain:
            raise Unfit(f'"{name}", which is a field or may be unset')
        return self.slots[name]

    def assign(self, name: str, kind: Type, value: str) -> None:
        package = self.plan.package
        if not (slot := self.slots.get(name)):
            slot = self.slots[name] = self.declare(kind)
            slot.is_certain = not self.conditions
        is_declared = name in package.variables or name in package.parameters
        if slot.type != kind and not (is_declared and (kind, slot.type) == ("int", "decimal")):
            raise Unfit(f'"{name}", which is {slot.type} and is given {kind}')
        # In Python, JSON's null and SQL's NULL are one.
        value = f"nullif({value}::jsonb, 'null')::text" if kind == "json" else value
        self.lines.append(f"{slot.name} := {value};")

    def as_json(self, slot: Slot) -> str:
        if slot.type not in _PLAIN_IN_JSON and not str(slot.type).startswith("sql:"):
            raise Unfit(f"a {slot.type} value that is returned or submitted")
        return slot.name

    def template(self, template: object, kind: str | None = None) -> str:
        """The SQL for a template's value, which must be of type `kind`; without one, as text."""
        if not isinstance(template, str):
            raise Unfit("a list or a mapping that holds variables")
        if (whole := templates.WHOLE.fullmatch(template)) and kind:
            slot = self.read(whole[1])
            if slot.type != kind:
                raise Unfit(f"{template}, which is {slot.type} and is submitted as {kind}")
            value = self.as_json(slot)
        else:
            pieces = ["", whole[1], ""] if whole else templates.INSIDE.split(template)
            slots = [self.read(name or "") for name in pieces[1::2]]
            if kind not in (None, "text") or any(
                s.type not in ("text", "int", "uuid") for s in slots
            ):
                raise Unfit(f"the types in {template}")
            pieces[0::2] = map(sql.quote_text, pieces[0::2])
            pieces[1::2] = (f"{slot.name}::text" for slot in slots)
            value = f"({' || '.join(pieces)})"
        # A null may be allowed, and NaN is not; the ordinary path knows.
        is_odd = f" OR {value} IN ('NaN', 'Infinity', '-Infinity')" * (kind == "decimal")
        self.decline_if(f"{value} IS NULL{is_odd}")
        return value

    def submit(
        self, package: str, values: dict[str, str], id: str, delay: float, queue: str
    ) -> None:
        """Add a job to the outbox, given the SQL for its id and for each parameter."""
        job_id, body, name = (
            self.declare("text").name,
            self.declare("text").name,
            sql.quote_text(package),
        )
        document = _json_object({"id": job_id, "package": name, "parameters": _json_object(values)})
        self.lines.append(f"{job_id} := {id}; {body} := {document};")
        self.decline_if(
            f"octet_length({job_id}) NOT BETWEEN 1 AND {MAX_ID_BYTES} "
            f"OR octet_length({body}) > {MAX_BODY_BYTES}"
        )
        row = (
            f"clock_timestamp() + make_interval(secs => {delay}), {job_id}, {name}, '', "
            f"{sql.quote_text(queue)}, convert_to({body}, 'UTF8'), NULL, enlist_id"
        )
        self.lines.append(outbox.insert(row) + ";")
        self.sends = True

    def decline_if(self, condition: str) -> None:
        self.lines.append(f"IF {condition} THEN RAISE 'declined'; END IF;")

    async def _bind(self, statement: sql.Statement, wants_rows: bool) -> tuple[Binding, str]:
        if not statement.is_query or statement.selects_into or _TELLTALES & {*statement.words}:
            raise Unfit("a statement that could act otherwise inside a procedure")
        values = {name: Typed(self.read(name).type, None) for name in statement.references}
        binding = await bind(self.session, statement, values, wants_rows)
        return binding, binding.render(lambda name: self.slots[name].name)

    async def execute(self, statement: sql.Statement, count: str | None = None) -> None:
        binding, text = await self._bind(statement, wants_rows=False)
        if binding.prepared.get_attributes() or statement.words[0] == "select":
            self.lines.append(
                f"enlist_count := 0; FOR enlist_row IN {text}\n"
                "LOOP enlist_count := enlist_count + 1; END LOOP;"
            )
        else:
            self.lines.append(
                f"{text}\n;" + " GET DIAGNOSTICS enlist_count = ROW_COUNT;" * bool(count)
            )
        if count:
            self.assign(count, "int", "enlist_count")

    async def fetch_row(self, statement: sql.Statement) -> list[tuple[Type, str]]:
        """Run a statement that must give one row. Returns each column's type and its SQL."""
        binding, text = await self._bind(statement, wants_rows=True)
        columns = {
            f"enlist_row.{sql.quote_name(c.name)}": c.type.oid
            for c in binding.prepared.get_attributes()
        }
        if not columns or len(columns) < len(binding.columns):
            raise Unfit("columns without names of their own")
        self.lines.append(f"{text}\nINTO STRICT enlist_row;")
        # If a column's type changed, an assignment would round its values without a word.
        # COALESCE gives a domain's base type, as the statement's description does.
        changed = " OR ".join(
            f"pg_typeof(coalesce({name}, NULL))::oid <> {oid}" for name, oid in columns.items()
        )
        self.lines.append(f"IF {changed} THEN RAISE datatype_mismatch; END IF;")
        return [(kind, name) for (_, kind), name in zip(binding.columns, columns, strict=True)]

    async def children(self) -> None:
        """Compile the tasks of the container at hand."""
        nodes = self.node.children
        for node in nodes:
            if [edge.constraint for edge in node.edges] != ["follows"] * (node is not nodes[0]):
                raise Unfit(f'the order of "{node.label}"')
            if node.connection != HOME:
                raise Unfit(f'the connection of "{node.label}"')
            if not node.task.disabled:
                await self.add(node)

    async def add(self, node: Node) -> None:
        if (node.timeout or SHORTEST_TIMEOUT) < SHORTEST_TIMEOUT:
            raise Unfit(f'the timeout of "{node.label}"')
        if condition := node.task.when:
            [(_, holds)] = await self.fetch_row(sql.expression(condition, test=True))
            self.lines.append(f"IF {holds} THEN")
            self.conditions += 1
        self.node = node
        if not await node.task.compile(self):
            raise Unfit(f'the task "{node.label}"')
        if condition:
            self.lines.append("END IF;")
            self.conditions -= 1


@dataclass(frozen=True)
class Compiled:
    """`call` takes an array of ids, one of digests, and one for each of `variables`.

    It returns how many jobs it came to, and the positions, from 1, of those that had a receipt.
    """

    name: str
    call: str
    variables: list[str]
    sends: bool


async def compile_plan(session: Session, plan: Plan, queue_of: Callable[[str], str]) -> Compiled:
    """Create the procedure, if it is not there yet. Raises `Unfit`, or a statement's error."""
    package, procedure = plan.package, Procedure(session, plan, queue_of)
    declared = package.parameters | package.variables
    for n, (name, declaration) in enumerate(declared.items()):
        procedure.slots[name] = procedure.declare(declaration.type, f"enlist_a{n}[enlist_n]")
    procedure.slots["job_id"] = Slot("enlist_id", "text")
    procedure.slots["attempt"] = procedure.declare("int", "1")
    await procedure.add(plan.root)
    if package.returns:
        if unset := set(package.returns) - set(procedure.slots):
            raise Unfit(f'returning "{min(unset)}", which no task sets')
        result = _json_object({n: procedure.as_json(procedure.slots[n]) for n in package.returns})
        procedure.lines.append(receipts.store_result("enlist_id", result) + ";")

    arrays = [
        f"{kind}[]"
        for kind in (
            "text",
            "bytea",
            *(sent_as(as_iso(Typed(d.type, None)).type) for d in declared.values()),
        )
    ]
    names = ["enlist_ids", "enlist_digests", *(f"enlist_a{n}" for n in range(len(declared)))]
    signature = ", ".join(f"{name} {kind}" for name, kind in zip(names, arrays, strict=True))
    definition = (
        f"({signature}, INOUT enlist_reached int, INOUT enlist_taken int[]) "
        f"LANGUAGE plpgsql AS {sql.quote_text(_body(procedure))}"
    )
    name = f"batch_{hashlib.sha256(definition.encode()).hexdigest()[:32]}"
    # Its name is its text's hash, so one that another worker has made is the same.
    if not await session.fetchval("SELECT to_regproc($1)", f"enlist.{name}"):
        with suppress(asyncpg.DuplicateFunctionError, asyncpg.UniqueViolationError):
            await session.execute(f"CREATE PROCEDURE enlist.{name} {definition}")
    arguments = ", ".join(f"${n}::{kind}" for n, kind in enumerate(arrays, 1))
    return Compiled(
        name, f"CALL enlist.{name}({arguments}, 0, '{{}}')", list(declared), procedure.sends
    )


def _json_object(values: dict[str, str]) -> str:
    pairs = (f"{sql.quote_text(name)}, {value}" for name, value in values.items())
    return f"jsonb_build_object({', '.join(pairs)})"


def _body(procedure: Procedure) -> str:
    plan, newline = procedure.plan, "\n"
    claim = receipts.claim_new(
        "enlist_id", "enlist_digests[enlist_n]", sql.quote_text(plan.package.name)
    )
    return f"""#variable_conflict use_column
        DECLARE enlist_id text; enlist_row record; enlist_count int8;
            enlist_until timestamptz := clock_timestamp() + interval '{BUDGET_SECONDS} s';
        BEGIN
        COMMIT; SET TRANSACTION ISOLATION LEVEL {plan.root.level};
        FOR enlist_n IN 1 .. cardinality(enlist_ids) LOOP
            enlist_id := enlist_ids[enlist_n]; enlist_reached := enlist_n;
            {claim};
            IF FOUND THEN
                DECLARE {newline.join(procedure.declarations)}
                BEGIN {newline.join(procedure.lines)}
                END;
                RESET synchronous_commit; COMMIT AND CHAIN;
            ELSE
                enlist_taken := enlist_taken || enlist_n; ROLLBACK AND CHAIN;
            END IF;
            {_IN_PROCEDURE_RESET};
            EXIT WHEN clock_timestamp() > enlist_until;
        END LOOP;
        PERFORM {UNLOCK};
        END"""


# PL/pgSQL has a CLOSE of its own.
_IN_PROCEDURE_RESET = RESET_BUT_LOCKS.replace("CLOSE ALL", "EXECUTE 'CLOSE ALL'")

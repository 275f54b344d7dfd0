"""Reads JSON Lines as jobs. A line holds a job's parameters, or a whole job."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO

from enlist import job as wire
from enlist.client.batches import id_reader, message
from enlist.errors import EnlistError, InputError
from enlist.values import brief

if TYPE_CHECKING:
    from enlist.model.package import Package

_JOB_KEYS = {"id", "package", "parameters"}
_FORM = 'Write one JSON object on each line, as in {"order_id": 1042}'


def read_lines(
    file: TextIO, name: str, package: "Package | None", shared: dict[str, Any], ids: str | None
) -> Iterator[tuple[wire.Message, bool]]:
    """Each line's message, and whether it has an id of its own. `shared` fills in parameters.

    Values are checked and then sent as written, so a job is the same with or without `package`.
    """
    read_id = id_reader(ids)
    for number, line in enumerate(iter(lambda: file.readline(wire.MAX_BODY_BYTES + 1), ""), 1):
        if line.isspace() and len(line) <= wire.MAX_BODY_BYTES:
            continue
        try:
            job_id, parameters = _read(line, name, package)
            parameters = shared | parameters
            if package:
                package.read_parameters(parameters)
            job_id = read_id(parameters) if job_id is None else job_id
            yield message(name, parameters, job_id), job_id is not None
        except (EnlistError, ValueError) as error:
            why = str(error).rstrip(".")
            raise InputError(f"{file.name}, line {number}: {why}. Nothing was submitted.") from None


def _read(line: str, name: str, package: "Package | None") -> tuple[object, dict[str, Any]]:
    try:
        document = wire.read_body(line.encode(errors="surrogateescape"))
    except ValueError as error:
        raise ValueError(f"{str(error).replace('the body', 'it', 1)}. {_FORM}") from None
    if type(document) is not dict:
        raise ValueError(f"it is not a JSON object. {_FORM}")
    if package and "parameters" in package.parameters and document.keys() <= {*package.parameters}:
        return None, document
    if "parameters" not in document:
        if package and "id" in document and "id" not in package.parameters:
            raise ValueError('to give the job an id, write {"id": ..., "parameters": {...}}')
        return None, document
    if others := document.keys() - _JOB_KEYS:
        raise ValueError(f'a job has "id", "package" and "parameters", not {brief(min(others))}')
    if document.get("package", name) != name:
        raise ValueError(f"it is a job for {brief(document['package'])}, not for {brief(name)}")
    if type(document["parameters"]) is not dict:
        raise ValueError('"parameters" must be a JSON object of names and values')
    return document.get("id"), document["parameters"]

"""The JSON Schema of a package file, made from the model."""

from typing import Any

from pydantic.json_schema import models_json_schema

from enlist.model.fields import Model
from enlist.model.package import Package
from enlist.model.task import KINDS


def json_schema() -> dict[str, Any]:
    kinds = [KINDS[key] for key in sorted(KINDS)]
    models: list[type[Model]] = [Package, *kinds]
    _, schema = models_json_schema([(model, "validation") for model in models])
    definitions = schema["$defs"]
    definitions["Task"] = {"anyOf": [{"$ref": f"#/$defs/{kind.__name__}"} for kind in kinds]}
    package = definitions.pop("Package")
    for key, field in Package.model_fields.items():
        if field.exclude:
            del package["properties"][key]
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **package, "$defs": definitions}

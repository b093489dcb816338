"""Read the parts of a tool's JSON schema that say how an argument is written."""

from collections.abc import Iterator

from fdecode.chat.messages import Json

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_DEEPEST = 16  # of references and unions, which may be circular


def properties_of(schema: object, root: Json) -> Json:
    found = next((own["properties"] for own in options_of(schema, root) if "properties" in own), {})
    return found if isinstance(found, dict) else {}


def options_of(schema: object, root: Json, depth: int = 0) -> Iterator[Json]:
    """The alternatives that a schema allows, each with at most one `type`, and with no reference."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        yield {}
        return
    if schema.get("nullable") is True:  # as transformers writes an optional parameter
        yield {"type": "null"}
    union = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(path := schema.get("$ref"), str):
        yield from options_of(_at(root, path), root, depth + 1)
    elif isinstance(union, list) and "type" not in schema:
        yield from (option for each in union for option in options_of(each, root, depth + 1))
    elif isinstance(kinds := schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in kinds)
    else:
        yield schema


def values_of(option: Json) -> list[object] | None:
    """All that it allows, if it lists them."""
    return [option["const"]] if "const" in option else option["enum"] if isinstance(option.get("enum"), list) else None


def types_of(schema: object, root: Json) -> set[str] | None:
    """The JSON types that it allows, or None if it does not say."""
    found: set[str] = set()
    for option in options_of(schema, root):
        if (values := values_of(option)) is not None:
            found |= set(map(type_of, values))
        elif isinstance(kind := option.get("type"), str):
            found |= {kind, "integer"} if kind == "number" else {kind}
        else:
            return None
    return found


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _at(root: Json, path: str) -> object:
    node: object = root
    for name in path.split("/")[1:]:
        node = node.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node

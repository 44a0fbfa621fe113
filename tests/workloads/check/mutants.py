"""Makes messages from an official MCP schema, each with one member changed, and judges them by it.

Prints a JSON line for each: the method, the message, the path of the change, and whether the schema
accepts it. With `--python-sdk` it instead reads such lines, and adds that SDK's verdict on results.
"""

import copy
import json
import sys
from pathlib import Path

RESULTS = {
    "initialize": "InitializeResult",
    "server/discover": "DiscoverResult",
    "tools/list": "ListToolsResult",
    "tools/call": "CallToolResult",
    "prompts/list": "ListPromptsResult",
    "prompts/get": "GetPromptResult",
    "resources/list": "ListResourcesResult",
    "resources/templates/list": "ListResourceTemplatesResult",
    "resources/read": "ReadResourceResult",
    "completion/complete": "CompleteResult",
    "roots/list": "ListRootsResult",
    "sampling/createMessage": "CreateMessageResult",
    "elicitation/create": "ElicitResult",
}
REQUESTS = [
    "Initialize",
    "Discover",
    "CallTool",
    "ListTools",
    "GetPrompt",
    "ReadResource",
    "Subscribe",
    "Complete",
    "SetLevel",
    "CreateMessage",
    "Elicit",
    "GetTask",
]
NOTIFICATIONS = ["Progress", "Cancelled", "LoggingMessage", "ResourceUpdated", "TaskStatus"]
# Strings that have a meaning which their schema does not give.
TEXTS = {
    "data": "AAAA",
    "blob": "AAAA",
    "uri": "file:///a",
    "src": "https://a.example/i",
    "websiteUrl": "https://a.example",
    "lastModified": "2026-01-01T00:00:00Z",
    "resultType": "complete",
}
# The most alternatives that a union in the schemas has, apart from the fields of forms.
ALTERNATIVES = 6


class Examples:
    def __init__(self, definitions, revision):
        self.definitions = definitions
        versions = ["protocolVersion", "io.modelcontextprotocol/protocolVersion"]
        self.texts = TEXTS | dict.fromkeys(versions, revision)

    def make(self, schema, choice, name=""):
        """A value with every member that the schema knows. `choice` picks among alternatives."""
        if "$ref" in schema:
            target = schema["$ref"].rsplit("/", 1)[1]
            is_open = target == "JSONObject"
            return {} if is_open else self.make(self.definitions[target], choice, name)
        if "const" in schema or "enum" in schema:
            return schema["const"] if "const" in schema else schema["enum"][0]
        if "anyOf" in schema:
            return self.make(schema["anyOf"][choice % len(schema["anyOf"])], choice, name)
        if "allOf" in schema:
            return {k: v for part in schema["allOf"] for k, v in self.make(part, choice).items()}
        kind = schema.get("type", "string")
        kind = kind[0] if isinstance(kind, list) else kind
        if kind == "object":
            members = schema.get("properties", {}).items()
            return {key: self.make(inner, choice, key) for key, inner in members}
        if kind == "array":
            return [self.make(schema["items"], choice, name)]
        return {"string": self.texts.get(name, "a"), "boolean": False}.get(kind, 1)


def changes(value, path=""):
    """Each copy of a value in which one member is missing, null or of another type."""
    is_object = isinstance(value, dict)
    for key in value if is_object else range(len(value)) if isinstance(value, list) else []:
        inner = f"{path}.{key}" if is_object else f"{path}[{key}]"
        other = True if isinstance(value[key], str) else "other"
        replacements = [
            (inner, "null", None),
            (inner, "retyped", other),
            *changes(value[key], inner),
        ]
        for where, how, replacement in replacements:
            changed = copy.copy(value)
            changed[key] = replacement
            yield where, how, changed
        if is_object:
            yield inner, "missing", {name: kept for name, kept in value.items() if name != key}


def from_schema(path):
    import jsonschema

    root = json.loads(path.read_bytes())
    section = "$defs" if "$defs" in root else "definitions"
    definitions = root[section]
    cases = [(method, "result", name) for method, name in RESULTS.items()]
    cases += [(None, "request", f"{name}Request") for name in REQUESTS]
    cases += [(None, "notification", f"{name}Notification") for name in NOTIFICATIONS]
    for method, kind, name in cases:
        if name not in definitions:
            continue
        schema, member = definitions[name], "result"
        if kind != "result":
            method, member = schema["properties"]["method"]["const"], "params"
            schema = schema["properties"]["params"]
        validator = jsonschema.validators.validator_for(root)({**schema, section: definitions})
        seen = set()
        for choice in range(ALTERNATIVES):
            whole = Examples(definitions, path.stem).make(schema, choice)
            for where, how, value in [(member, "whole", whole), *changes(whole, member)]:
                # Outside a union, each choice gives the same changes again.
                in_union = any(word in where for word in ("content", "ref")) or how == "whole"
                key = json.dumps(value) if in_union or method.startswith("elicit") else (where, how)
                if key not in seen:
                    seen.add(key)
                    case = {"method": method, "kind": kind, "path": where, "change": how}
                    print(json.dumps(case | {"value": value, "valid": validator.is_valid(value)}))


def by_python_sdk():
    from mcp import types

    for line in sys.stdin:
        case = json.loads(line)
        try:
            getattr(types, RESULTS[case["method"]]).model_validate(case["value"])
            print(json.dumps(case | {"python": True}))
        except ValueError:
            print(json.dumps(case | {"python": False}))


if sys.argv[1] == "--python-sdk":
    by_python_sdk()
else:
    from_schema(Path(sys.argv[1]))

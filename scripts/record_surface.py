"""Describe what programs can use of the importable Tercet: its config keys, commands and Python names.

record_release.py stores this for a release, and tests/released holds later versions to it.
"""

import dataclasses
import dis
import importlib
import importlib.metadata
import inspect
import json
import pkgutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer

import tercet
import tercet.v1
from tercet.config import Config, load_config

Json = dict[str, Any]

# Each value of each key is recorded as an override of this config.
BASE_CONFIG: Json = {
    "run_dir": "run",
    "model": {"path": "some/model", "lora": {}},
    "tasks": {"path": "train.jsonl"},
    "eval": {"path": "test.jsonl"},
    "rewards": [{"fn": "code.py:reward"}],
    "filters": [{"fn": "code.py:keep"}],
    "shaping": [{"fn": "code.py:shape"}],
    "serve": {"auto_commit": {"episodes": 8, "every_s": 60}},
}

# Some values are valid only beside others. The first of these contexts in which a value loads is recorded with it.
CONTEXTS: list[list[str]] = [
    [],
    ["tasks.path=null", "mode=train"],
    ["eval.path=null"],
    ["eval.path=null", "eval.dataset=some/data"],
    ["tasks.path=null", "tasks.sets=[{path: a.jsonl}]"],
    ["tasks.path=null", "tasks.sets=[{}]"],
    ["tasks.path=null", "tasks.sets=[{dataset: some/data}]"],
    ["eval.path=null", "eval.sets=[{path: a.jsonl}]"],
    ["eval.path=null", "eval.sets=[{}]"],
    ["eval.path=null", "eval.sets=[{dataset: some/data}]"],
    ["tasks.path=null", "tasks.sets=[{path: a.jsonl}, {path: b.jsonl, demonstrations: true}]", "algorithm.name=mix"],
    ["algorithm.name=ppo"],
    ["rollout.workflow=code.py:workflow"],
    ["algorithm.name=distill", "algorithm.teacher=some/teacher"],
    ["serve.tls_cert=cert.pem", "serve.tls_key=key.pem"],
]

# For keys whose type does not say what they take, by the last part of their name.
DEVICES = ["auto", "cpu", "mps", "cuda", "cuda:1"]
EXAMPLES: dict[str, list[Any]] = {
    "algorithm": ["grpo"],
    "betas": [[0.9, 0.999], [0, 0]],
    "device": DEVICES,
    "filters": [[], ["code.py:keep"]],
    "map": ["code.py:prepare"],
    "rewards": [[], ["code.py:reward"]],
    "sets": [[]],
    "shaping": [[], ["code.py:shape"]],
    "tables": [{"train": 1.0}, {"rl": 3, "sft": 1}],
    "template": ["Solve: {{ question }}"],
    "url": [f"{scheme}://user@host/database" for scheme in ("postgres", "postgresql", "postgresql+psycopg")],
    "urls": [[], ["http://127.0.0.1:8000"]],
    "workflow": ["single_turn", "tools", "environment", "gymnasium", "code.py:workflow"],
}

SPECIAL_METHODS = ("__init__", "__enter__", "__exit__", "__iter__", "__aenter__", "__aexit__", "__aiter__")
# What grpcio-tools leaves in a stub module from its own version check.
GENERATOR_NAMES = ("GRPC_GENERATED_VERSION", "GRPC_VERSION", "first_version_is_lower")


def describe_config() -> Json:
    """Return the base config and, for each key, lists of overrides that load. A list's last item sets the key."""
    schema = Config.model_json_schema()
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "config.yaml")
        base.write_text(json.dumps(BASE_CONFIG))
        keys = {
            key: [_in_context(base, f"{key}={text}") for text in dict.fromkeys(map(json.dumps, values))]
            for key, values in _keys_and_values(schema, schema["$defs"], prefix="")
            if values
        }
    return {"base": BASE_CONFIG, "keys": keys}


def _keys_and_values(section: Json, sections: Json, prefix: str) -> Iterator[tuple[str, list[Any]]]:
    """Walk a JSON schema. Yield each dotted key with values that it should accept, its default among them."""
    from tercet.config.algorithm import PARTS

    for name, field in section["properties"].items():
        key = prefix + name
        values = [field["default"]] if "default" in field and "$ref" not in field else []
        if prefix == "algorithm." and name in PARTS:
            values += [*PARTS[name], "code.py:part"]
        values += EXAMPLES.get(name, [])
        for variant in field.get("anyOf", [field]):
            if reference := variant.get("$ref") or variant.get("items", {}).get("$ref"):
                inner = sections[reference.rpartition("/")[2]]
                if "properties" in inner:
                    yield from _keys_and_values(inner, sections, f"{key}.0." if "items" in variant else f"{key}.")
                    continue
            if name not in EXAMPLES and name not in PARTS:
                values += _values_of(variant)
        yield key, values


def _values_of(schema: Json) -> list[Any]:
    """Return every choice of a type, or else examples of it, with its bounds."""
    if "enum" in schema or "const" in schema:
        return list(schema.get("enum") or [schema["const"]])
    bounds = [schema[bound] for bound in ("minimum", "maximum") if bound in schema]
    match schema.get("type"):
        case "null":
            return [None]
        case "boolean":
            return [False, True]
        case "integer":
            return bounds or [1]
        case "number":
            fraction = max(schema.get("minimum", 0), 0) + 0.5
            return [fraction, *bounds]
        case "string":
            return list(DEVICES) if "cuda" in schema.get("pattern", "") else ["text"]
        case "array":
            empty: list[Any] = [] if schema.get("minItems") else [[]]
            return empty + [[item] for item in _values_of(schema["items"])]
        case "object":
            return [{}, {"keyword": [1, "two", None]}]
    raise SystemExit(f"There are no values for the type {schema}. Add its key to EXAMPLES.")


def _in_context(base: Path, override: str) -> list[str]:
    """Return the override, after those that it needs to load."""
    for context in CONTEXTS:
        try:
            load_config(base, [*context, override])
        except tercet.TercetError:
            continue
        return [*context, override]
    raise SystemExit(f"{override} loads in none of CONTEXTS. Add one for it, or add its key to EXAMPLES.")


def describe_commands() -> Json:
    """Return the arguments and flags of `tercet` and of each of its commands."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="tercet")
    top: Any = typer.main.get_command(importlib.import_module(script.module).app)
    commands = {"tercet": top} | {f"tercet {name}": command for name, command in top.commands.items()}
    return {name: _describe_command(command) for name, command in commands.items()}


def _describe_command(command: Any) -> Json:
    arguments, flags = [], {}
    annotations = get_type_hints(command.callback)
    for parameter in command.params:
        annotation = annotations[parameter.name]
        described = {
            "required": parameter.required,
            "many": parameter.multiple or parameter.nargs == -1,
            "choices": list(get_args(annotation)) if get_origin(annotation) is Literal else [],
        }
        if parameter.param_type_name == "argument":
            arguments.append({"name": parameter.name} | described)
            continue
        for flag in (*parameter.opts, *parameter.secondary_opts):
            flags[flag] = described | {"takes_value": not parameter.is_flag, "variable": parameter.envvar}
    return {"arguments": arguments, "flags": flags}


def describe_python() -> Json:
    """Return each public name, such as `Group`, `Group.id` or `Client.commit`, with its bases or parameters."""
    names: Json = {}
    for name in tercet.__all__:
        value = getattr(tercet, name)
        if inspect.isclass(value):
            names |= _describe_class(name, value)
        else:
            names[name] = _describe_function(value)
    return names


def _describe_class(name: str, cls: type) -> Json:
    own = [base for base in cls.__mro__ if base.__module__.startswith("tercet")]
    public_bases = [base for base in cls.__mro__[1:-1] if base not in own or base.__name__ in tercet.__all__]
    # Another library's class counts by itself. What it inherits from is that library's affair.
    bases = [base.__name__ for base in public_bases if base in own or any(base in ours.__bases__ for ours in own)]
    names: Json = {name: {"bases": bases}}
    if dataclasses.is_dataclass(cls):
        names |= {f"{name}.{field.name}": {} for field in dataclasses.fields(cls)}
    for base in reversed(own):
        for member, value in vars(base).items():
            if inspect.isfunction(value) and (_is_public(member) or member in SPECIAL_METHODS):
                names[f"{name}.{member}"] = _describe_function(value)
            elif _is_public(member):
                names[f"{name}.{member}"] = {}
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            assigned = [step.argval for step in dis.get_instructions(constructor) if step.opname == "STORE_ATTR"]
            names |= {f"{name}.{attribute}": {} for attribute in assigned if _is_public(attribute)}
    return names


def _describe_function(function: Any) -> Json:
    parameters = [
        {"name": parameter.name, "kind": parameter.kind.name.lower(), "required": _is_required(parameter)}
        for parameter in inspect.signature(function).parameters.values()
    ]
    return {"async": inspect.iscoroutinefunction(function), "parameters": parameters}


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def _is_public(name: str) -> bool:
    return not name.startswith("_")


def describe_stubs() -> dict[str, list[str]]:
    """Return the names in each module of `tercet.v1`. `buf breaking` guards their fields and methods."""
    stubs = {}
    for found in pkgutil.iter_modules(tercet.v1.__path__, prefix="tercet.v1."):
        members = vars(importlib.import_module(found.name))
        stubs[found.name] = sorted(
            name
            for name, value in members.items()
            if _is_public(name) and not inspect.ismodule(value) and name not in GENERATOR_NAMES
        )
    return stubs


def describe_surface() -> Json:
    return {
        "config": describe_config(),
        "commands": describe_commands(),
        "python": describe_python(),
        "stubs": describe_stubs(),
    }

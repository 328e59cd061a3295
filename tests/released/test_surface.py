"""A program written against a release still finds its config keys, commands, flags and Python names.

Anything may be added, and a default may change. The HTTP routes are checked in test_run_folders.py, on a served run.
"""

import json
import os
import runpy
import subprocess
import sys

import pytest

import tercet
from released.recordings import RELEASES, lost_or_changed, read_surface
from support.projects import ROOT, wait_for
from tercet.config import load_config

# Today's surface is described by the same code that recorded the releases'.
RECORDER = runpy.run_path(str(ROOT / "scripts/record_surface.py"))
POSITIONAL = ("positional_only", "positional_or_keyword")
KEYWORD = ("positional_or_keyword", "keyword_only")


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def surface(request):
    return read_surface(request.param)


def refused_settings(config, folder):
    """List the recorded settings that no longer load."""
    base = folder / "config.yaml"
    base.write_text(json.dumps(config["base"]))
    problems = []
    for cases in config["keys"].values():
        for overrides in cases:
            try:
                load_config(base, overrides)
            except tercet.TercetError as error:
                problems.append(f"{' '.join(overrides)} is refused: {error}")
    return problems


def broken_commands(released, today):
    """List the ways in which a command line that worked could now fail."""
    problems = []
    for command, old in released.items():
        if command not in today:
            problems.append(f"{command} is gone")
            continue
        new = today[command]
        old_names = [argument["name"] for argument in old["arguments"]]
        for position, argument in enumerate(new["arguments"]):
            if argument["name"] in old_names and old_names.index(argument["name"]) != position:
                problems.append(f"{command}: the argument {argument['name']} has moved")

        # An argument is known by its position, so it may be renamed.
        old_inputs, new_inputs = arguments_and_flags(old), arguments_and_flags(new)
        for name, old_input in old_inputs.items():
            problems += [f"{command}: {name} {change}" for change in narrowings(old_input, new_inputs.get(name))]
        for name, new_input in new_inputs.items():
            if name not in old_inputs and new_input["required"]:
                problems.append(f"{command}: {name} is now required")
    return problems


def arguments_and_flags(command):
    arguments = {f"argument {number}": argument for number, argument in enumerate(command["arguments"], start=1)}
    return arguments | command["flags"]


def narrowings(old, new):
    """Yield the ways in which an argument or a flag takes less than it did."""
    if new is None:
        yield "is gone"
        return
    if new["required"] and not old["required"]:
        yield "is now required"
    if old["many"] and not new["many"]:
        yield "takes only one value"
    keeps_its_choices = old["choices"] and set(old["choices"]) <= set(new["choices"])
    if new["choices"] and not keeps_its_choices:
        yield "has fewer choices"
    if old.get("takes_value") != new.get("takes_value"):
        yield "has changed between a switch and a flag with a value"
    if old.get("variable") and old["variable"] != new["variable"]:
        yield f"no longer reads {old['variable']}"


def broken_names(released, today):
    """List the ways in which Python code that worked could now fail."""
    problems = []
    for name, old in released.items():
        if name not in today:
            problems.append(f"{name} is gone")
            continue
        new = today[name]
        problems += [f"{name} is no {base}" for base in old.get("bases", ()) if base not in new.get("bases", ())]
        if old.get("async") != new.get("async"):
            problems.append(f"{name} has changed between an attribute, a function and a coroutine function")
        elif "parameters" in old:
            problems += [f"{name}: {change}" for change in broken_calls(old["parameters"], new["parameters"])]
    return problems


def broken_calls(old_parameters, new_parameters):
    """Yield the ways in which a call that fitted the old parameters does not fit the new ones."""
    old_order = [parameter["name"] for parameter in old_parameters if parameter["kind"] in POSITIONAL]
    new_order = [parameter["name"] for parameter in new_parameters if parameter["kind"] in POSITIONAL]
    if new_order[: len(old_order)] != old_order:
        yield "the positional parameters have changed"

    keywords = {parameter["name"] for parameter in new_parameters if parameter["kind"] in KEYWORD}
    kinds = {parameter["kind"] for parameter in new_parameters}
    for parameter in old_parameters:
        if parameter["kind"] in KEYWORD and parameter["name"] not in keywords:
            yield f"{parameter['name']} is gone"
        if parameter["kind"] in ("var_positional", "var_keyword") and parameter["kind"] not in kinds:
            yield f"{parameter['name']} is gone"

    was_required = {parameter["name"] for parameter in old_parameters if parameter["required"]}
    for parameter in new_parameters:
        if parameter["required"] and parameter["name"] not in was_required:
            yield f"{parameter['name']} is now required"


def missing_stubs(released, today):
    return [f"{module}.{name}" for module in released for name in released[module] if name not in today.get(module, ())]


def test_every_config_key_takes_the_values_that_it_took(surface, tmp_path):
    assert refused_settings(surface["config"], tmp_path) == []


def test_every_command_takes_the_arguments_and_flags_that_it_took(surface):
    assert broken_commands(surface["commands"], RECORDER["describe_commands"]()) == []


def test_every_python_name_is_used_as_it_was(surface):
    assert broken_names(surface["python"], RECORDER["describe_python"]()) == []
    assert missing_stubs(surface["stubs"], RECORDER["describe_stubs"]()) == []


def test_the_health_check_of_containers_keeps_its_module_and_its_targets(project, redis_url):
    def is_healthy(target):
        command = [sys.executable, "-m", "tercet.cli.health", target]
        done = subprocess.run(command, env=os.environ | {"TERCET_REDIS": redis_url}, capture_output=True, text=True)
        assert done.stderr == ""  # a missing module exits with 1 too
        return done.returncode == 0

    project.write("buffer.yaml", "run_dir: store")
    _, address = project.start_buffer("buffer.yaml")
    assert is_healthy(address)
    assert not is_healthy("worker")
    project.launch("worker", "config.yaml", "--redis", redis_url)
    wait_for(lambda: is_healthy("worker"), "the worker")


# The rest shows that each guard can fail.


@pytest.mark.parametrize("setting", ["rollout.removed_key=1", "rollout.engine=removed_choice", "rollout.samples=0"])
def test_a_lost_key_or_value_is_noticed(surface, setting, tmp_path):
    config = surface["config"] | {"keys": {"key": [[setting]]}}
    (problem,) = refused_settings(config, tmp_path)
    assert problem.startswith(f"{setting} is refused")


OPTIONAL = {"required": False, "many": False, "choices": []}
FLAG = OPTIONAL | {"takes_value": True, "variable": None}


@pytest.mark.parametrize(
    ("command", "change", "problem"),
    [
        ("export", lambda command: command["flags"].pop("--step"), "--step is gone"),
        ("export", lambda command: command["flags"]["--step"].update(required=True), "--step is now required"),
        ("export", lambda command: command["flags"].update({"--new": FLAG | {"required": True}}), "--new is now"),
        ("export", lambda command: command["flags"]["--dtype"]["choices"].pop(), "--dtype has fewer choices"),
        ("export", lambda command: command["flags"]["--merge"].update(takes_value=True), "--merge has changed"),
        ("export", lambda command: command["arguments"].reverse(), "the argument out has moved"),
        ("export", lambda command: command["arguments"].pop(), "argument 2 is gone"),
        ("run", lambda command: command["arguments"][1].update(many=False), "argument 2 takes only one value"),
        ("worker", lambda command: command["flags"]["--redis"].update(variable=None), "--redis no longer reads"),
    ],
)
def test_a_narrowed_command_is_noticed(command, change, problem):
    released, today = RECORDER["describe_commands"](), RECORDER["describe_commands"]()
    change(today[f"tercet {command}"])
    assert broken_commands(released, today)[0].startswith(f"tercet {command}: {problem}")


def test_a_command_may_be_added_or_widened_but_not_removed():
    released, today = RECORDER["describe_commands"](), RECORDER["describe_commands"]()
    today["tercet new"] = {"arguments": [], "flags": {}}
    today["tercet export"]["arguments"].append(OPTIONAL | {"name": "new"})
    today["tercet export"]["flags"]["--new"] = FLAG
    today["tercet export"]["flags"]["--dtype"]["choices"].append("new")
    del today["tercet dump"]
    assert broken_commands(released, today) == ["tercet dump is gone"]


async def awaited_read(self, size=None, *, timeout_s=600): ...


@pytest.mark.parametrize(
    ("read", "problem"),
    [
        (lambda self, size=None: None, ": timeout_s is gone"),
        (lambda self, count=None, *, timeout_s=600: None, ": size is gone"),
        (lambda self, timeout_s=600, size=None: None, ": the positional parameters have changed"),
        (lambda self, *, size=None, timeout_s=600: None, ": the positional parameters have changed"),
        (lambda self, size, *, timeout_s=600: None, ": size is now required"),
        (lambda self, size=None, *, timeout_s=600, new: None, ": new is now required"),
        (awaited_read, " has changed between an attribute, a function and a coroutine function"),
    ],
)
def test_a_changed_method_is_noticed(surface, monkeypatch, read, problem):
    monkeypatch.setattr(tercet.BufferReader, "read", read)
    assert f"BufferReader.read{problem}" in broken_names(surface["python"], RECORDER["describe_python"]())


def test_a_name_or_an_optional_parameter_may_be_added_but_not_removed(monkeypatch):
    released = RECORDER["describe_python"]() | {"Group.removed_field": {}, "EndOfDataError": {"bases": ["KeyError"]}}
    monkeypatch.setattr(tercet.BufferWriter, "new", lambda self: None, raising=False)
    monkeypatch.setattr(tercet.BufferWriter, "acquire", lambda self, new=None, *, newer=None: None)
    monkeypatch.delattr(tercet.BufferWriter, "__enter__")
    assert sorted(broken_names(released, RECORDER["describe_python"]())) == [
        "BufferWriter.__enter__ is gone",
        "EndOfDataError is no KeyError",
        "Group.removed_field is gone",
    ]


def test_a_lost_stub_is_noticed():
    released = {"tercet.v1.common_pb2": ["Snapshot", "Removed"]}
    assert missing_stubs(released, RECORDER["describe_stubs"]()) == ["tercet.v1.common_pb2.Removed"]


def test_a_stored_field_may_be_added_but_not_lost_or_changed():
    recorded = [{"reward": 1.0, "tokens": [1, 2], "error": None, "info": {"turns": 2}}]
    now = [{"reward": 0.5, "tokens": [1], "info": {"turns": 2, "new": 1}, "new": 1}]
    assert lost_or_changed(recorded, now) == [
        "[0].reward was 1.0 and is 0.5",
        "[0].tokens had 2 items and has 1",
        "[0].error is gone",
    ]

"""From a YAML file and `key=value` overrides to a Config with absolute paths."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from tercet import run_folder
from tercet.config.algorithm import PARTS
from tercet.config.base import Section
from tercet.config.explain import explain
from tercet.config.schema import BufferOnlyConfig, Config
from tercet.errors import TercetError
from tercet.textfiles import read_text

MAX_BYTES = 1 << 20
MAX_VALUES = 10_000
MAX_DEPTH = 32

Kind = TypeVar("Kind", bound=Section)


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, where plain YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Paths in the file are relative to it; paths in overrides are relative to the working folder."""
    return _validate(Config, _read(path, overrides), path)


def load_buffer_config(path: Path, overrides: Sequence[str] = ()) -> Config | BufferOnlyConfig:
    """A file with no keys but `run_dir` and `buffer` describes a buffer without a run."""
    data = _read(path, overrides)
    if data.keys() <= BufferOnlyConfig.model_fields.keys():
        return _validate(BufferOnlyConfig, data, path)
    return _validate(Config, data, path)


def load_saved_config(run_dir: Path, overrides: Sequence[str] = ()) -> Config | BufferOnlyConfig:
    """The settings that a run last started with, wherever its folder is now."""
    if not (run_dir / run_folder.RESOLVED_CONFIG).is_file():
        raise TercetError(f"{run_dir} is not a run folder: it has no {run_folder.RESOLVED_CONFIG}.")
    return load_buffer_config(run_dir / run_folder.RESOLVED_CONFIG, overrides).model_copy(
        update={"run_dir": run_dir.absolute()}
    )


def save_config(config: Config | BufferOnlyConfig) -> None:
    """Leave the settings in the run folder, complete and with absolute paths."""
    text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
    run_folder.replace_text(config.run_dir / run_folder.RESOLVED_CONFIG, text)


def _read(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    data = _parse(read_text(path, what="The config", max_bytes=MAX_BYTES), source=str(path))
    if not isinstance(data, dict):
        raise TercetError(f"{path} should hold `key: value` settings. `tercet init DIR` writes an example.")
    _anchor_paths(data, path.absolute().parent)
    for override in filter(None, overrides):  # a script's optional argument may be empty
        _apply(data, override)
    _anchor_paths(data, Path.cwd(), fallback=path.absolute().parent)
    return data


def _validate(kind: type[Kind], data: dict[str, Any], path: Path) -> Kind:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise TercetError(f"{path}: {explain(error)}") from None


def _parse(text: str, source: str) -> Any:
    try:
        _check_size(yaml.compose(text, _Loader), source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " It holds no-break spaces, as text copied from a web page does." if "\xa0" in text else ""
        raise TercetError(f"{source}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise TercetError(f"{source} is not valid YAML: {error}") from None
    except RecursionError:
        raise TercetError(f"{source} is nested more than {MAX_DEPTH} deep.") from None


def _check_size(root: yaml.Node | None, source: str) -> None:
    """Aliases let a small file stand for a huge or endless value, so count what it expands to."""
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
    raise TercetError(f"{source} holds more than {MAX_VALUES:,} values.")


def _apply(data: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise TercetError(f"The override '{override}' should be key=value, such as optimizer.lr=1e-5.")
    if key in ("steps", "epochs"):
        data.pop("steps", None)
        data.pop("epochs", None)
    node: Any = data
    *parents, leaf = key.split(".")
    try:
        for part in parents:
            if isinstance(node, dict) and node.get(part) is None:
                node[part] = {}
            node = node[int(part) if isinstance(node, list) else part]
        node[int(leaf) if isinstance(node, list) else leaf] = _parse(text, source=f"The override '{override}'")
    except (IndexError, TypeError, ValueError):
        raise TercetError(f"The override '{override}' names no setting. List items count from 0.") from None


def _anchor_paths(data: dict[str, Any], base: Path, fallback: Path | None = None) -> None:
    """Make paths absolute in place. An input that is missing under `base` is looked for under `fallback`."""

    def output(value: str) -> str:
        return os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (Path raises for an unknown ~user)

    def file(value: str) -> str:
        if fallback and not Path(output(value)).exists() and (fallback / value).exists():
            return os.path.normpath(fallback / value)
        return output(value)

    def model(value: str) -> str:
        return file(value) if value.startswith((".", "/", "~")) or Path(file(value)).is_dir() else value

    def code(value: str) -> str:
        where, colon, name = value.rpartition(":")
        return f"{file(where)}:{name}" if colon and where.endswith(".py") else value

    def update(node: Any, key: str, anchor: Callable[[str], str]) -> None:
        if isinstance(node, dict) and isinstance(node.get(key), str) and node[key]:
            node[key] = anchor(node[key])

    update(data, "run_dir", output)
    update(data.get("model"), "path", model)
    update(data.get("algorithm"), "teacher", model)
    for part in PARTS:
        update(data.get("algorithm"), part, code)
    for section in (data.get("tasks"), data.get("eval")):
        sets = section.get("sets") if isinstance(section, dict) else None
        for source in (section, *(sets if isinstance(sets, list) else ())):
            update(source, "path", file)
            update(source, "dataset", model)
            update(source, "map", code)
    if isinstance(rollout := data.get("rollout"), dict):
        update(rollout, "workflow", code)
        update(rollout.get("vllm"), "python", file)
        arguments = rollout.get("workflow_args")
        for key, value in arguments.items() if isinstance(arguments, dict) else ():
            update(arguments, key, code)
            if isinstance(value, list):
                value[:] = [code(each) if isinstance(each, str) else each for each in value]
    update(data.get("buffer"), "source", file)
    update(data.get("serve"), "tls_cert", file)
    update(data.get("serve"), "tls_key", file)
    for key in ("rewards", "filters", "shaping"):
        if isinstance(functions := data.get(key), list):
            functions[:] = [{"fn": function} if isinstance(function, str) else function for function in functions]
            for function in functions:
                update(function, "fn", code)
                if isinstance(function, dict) and function.get("fn") == "reward_model":
                    update(function.get("args"), "path", model)

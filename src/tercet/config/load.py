"""From a YAML file and `key=value` overrides to a Config with absolute paths."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from tercet import run_folder
from tercet.config.base import Section
from tercet.config.explain import explain
from tercet.config.paths import BaseFolders, OverrideText, check_path
from tercet.config.schema import BufferOnlyConfig, Config
from tercet.errors import TercetError
from tercet.textfiles import read_text

MAX_BYTES = 1 << 20
MAX_VALUES = 10_000
MAX_DEPTH = 32
MAX_CHARS = 4 * MAX_BYTES  # of all texts, with each alias written out
MAX_NUMBER_CHARS = 100

_FUNCTION_LISTS = ("rewards", "filters", "shaping")
_TAGS = "tag:yaml.org,2002:"  # which YAML abbreviates as !!
_QUOTED_CHARS = 100  # of an override, in a message

SectionT = TypeVar("SectionT", bound=Section)


class _Loader(yaml.SafeLoader):
    """Says in which line a value is wrong. Refuses a key given twice, where plain YAML would keep the last."""

    _values = 0  # that have been read

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Read one value. It stops at the limit, since PyYAML takes seconds over a megabyte of them."""
        self._values += 1
        if self._values > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it holds more than {MAX_VALUES:,} values")
        return super().compose_node(parent, index)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAGS)
        if kind in ("int", "float") and len(node.value) > MAX_NUMBER_CHARS:
            problem = f"a number may have up to {MAX_NUMBER_CHARS} characters"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):  # PyYAML trusts a value to fit its tag
            problem = f"{node.value!r:.40} is not a valid !!{kind}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else []:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _OverrideLoader(_Loader):
    """Marks its strings, so that a path in an override can start at the working folder."""

    def construct_override_text(self, node: yaml.ScalarNode) -> OverrideText:
        return OverrideText(self.construct_scalar(node))


_OverrideLoader.add_constructor(f"{_TAGS}str", _OverrideLoader.construct_override_text)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Read a run's config, and apply `key=value` overrides to it.

    Paths in the file are relative to the file, and paths in overrides to the working folder.
    """
    return _validate(Config, _read(path, overrides), path)


def load_buffer_config(path: Path, overrides: Sequence[str] = ()) -> Config | BufferOnlyConfig:
    """Read the buffer's config. A file with no keys but `run_dir` and `buffer` describes a buffer without a run."""
    data = _read(path, overrides)
    if data.keys() <= BufferOnlyConfig.model_fields.keys():
        return _validate(BufferOnlyConfig, data, path)
    return _validate(Config, data, path)


def load_saved_config(run_dir: Path, overrides: Sequence[str] = ()) -> Config | BufferOnlyConfig:
    """The settings that a run last started with, wherever its folder is now."""
    _check_given_path(run_dir, "The run folder")
    path = run_dir / run_folder.RESOLVED_CONFIG
    if not path.is_file():
        raise TercetError(f"{run_dir} is not a run folder: it has no {run_folder.RESOLVED_CONFIG}.")
    config = load_buffer_config(path, overrides)
    return config.model_copy(update={"run_dir": run_dir.absolute()})


def save_config(config: Config | BufferOnlyConfig) -> None:
    """Leave the settings in the run folder, complete and with absolute paths."""
    text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
    run_folder.replace_text(config.run_dir / run_folder.RESOLVED_CONFIG, text)


def _read(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """The file's settings with the overrides applied, not yet validated."""
    _check_given_path(path, "The config")
    text = read_text(path, what="The config", max_bytes=MAX_BYTES)
    data = _parse(text, _Loader, source=str(path))
    if not isinstance(data, dict):
        raise TercetError(f"{path} should hold `key: value` settings. `tercet init DIR` writes an example.")
    _expand_short_forms(data)
    for override in overrides:
        if override:  # a script's optional argument may be empty
            _apply_override(data, override)
            _expand_short_forms(data)
    return data


def _check_given_path(path: Path, what: str) -> None:
    try:
        check_path(str(path))
    except ValueError as error:
        raise TercetError(f"{what} cannot be read: {error}.") from None


def _expand_short_forms(data: dict[str, Any]) -> None:
    """Turn `rewards: [math]` into `rewards: [{fn: math}]`, so that an override can add `rewards.0.weight`.

    `algorithm: dapo` becomes `algorithm: {name: dapo}` for the same reason.
    """
    if isinstance(data.get("algorithm"), str):
        data["algorithm"] = {"name": data["algorithm"]}
    for key in _FUNCTION_LISTS:
        functions = data.get(key)
        if isinstance(functions, list):
            data[key] = [{"fn": function} if isinstance(function, str) else function for function in functions]


def _validate(schema: type[SectionT], data: dict[str, Any], path: Path) -> SectionT:
    folders = BaseFolders(of_config=path.absolute().parent, working=Path.cwd())
    try:
        return schema.model_validate(data, context=folders)
    except ValidationError as error:
        raise TercetError(f"{path}: {explain(error, data)}") from None


def _parse(text: str, loader: type[_Loader], source: str) -> Any:
    """Parse YAML within the limits on size and depth. `source` names the text in errors."""
    try:
        _check_size(yaml.compose(text, loader), source)
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " It holds no-break spaces, as text copied from a web page does." if "\xa0" in text else ""
        raise TercetError(f"{source}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise TercetError(f"{source} is not valid YAML: {error}") from None
    except RecursionError:
        raise TercetError(f"{source} is nested more than {MAX_DEPTH} deep.") from None


def _check_size(root: yaml.Node | None, source: str) -> None:
    """Refuse a document that expands to too much. Aliases let a small file stand for a huge or endless value."""
    pending = [(root, 0)]
    characters = 0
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
        elif node:
            characters += len(node.value)
            if characters > MAX_CHARS:
                raise TercetError(f"{source} holds more than {MAX_CHARS:,} characters, with its aliases written out.")
    raise TercetError(f"{source} holds more than {MAX_VALUES:,} values.")


def _apply_override(data: dict[str, Any], override: str) -> None:
    """Set the dotted key of `key=value` in the settings, and make any section that is missing on the way."""
    key, equals, text = override.partition("=")
    shown = override if len(override) <= _QUOTED_CHARS else f"{override[:_QUOTED_CHARS]}..."
    if not equals or not key or key.count(".") > MAX_DEPTH:
        raise TercetError(f"The override '{shown}' should be key=value, such as optimizer.lr=1e-5.")
    if key in ("steps", "epochs"):  # either replaces the other
        data.pop("steps", None)
        data.pop("epochs", None)
    node: Any = data
    *parents, leaf = key.split(".")
    try:
        for part in parents:
            if isinstance(node, dict) and node.get(part) is None:
                node[part] = {}
            node = node[_subscript(node, part)]
        node[_subscript(node, leaf)] = _parse(text, _OverrideLoader, source=f"The override '{shown}'")
    except (IndexError, TypeError, ValueError):
        raise TercetError(f"The override '{shown}' names no setting. List items count from 0.") from None


def _subscript(node: Any, part: str) -> int | str:
    """A part of a dotted key as a list's index or a mapping's key."""
    return int(part) if isinstance(node, list) else part

"""Jinja templates that make a text from a row's columns."""

from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import SandboxedEnvironment

from tercet.data.rows import fold, lookup
from tercet.errors import TercetError


class TextTemplate:
    """A function from a row to text. `columns` are the folded names of those that it reads.

    It is Jinja rather than str.format, whose single braces would take the \\boxed{answer} in a prompt for a column.
    """

    def __init__(self, text: str, key: str) -> None:
        """Compile a template. `key` names it in errors."""
        environment = SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
        try:
            self._template = environment.from_string(text)
            self._names = jinja2.meta.find_undeclared_variables(environment.parse(text))
        except jinja2.TemplateError as error:
            raise TercetError(f"{key} is not a Jinja template: {error}.") from None
        self._key = key
        self.columns = {fold(name) for name in self._names}

    def __call__(self, row: Mapping[str, Any]) -> str:
        values = {name: lookup(row, name) for name in self._names}
        try:
            return self._template.render({name: value for name, value in values.items() if value is not None})
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise TercetError(f"{self._key}: {error}. The columns are: {', '.join(map(str, row))}.") from None

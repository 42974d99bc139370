"""Runs a checkpoint's chat template in jinja2's sandbox, with the options of transformers."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class ChatTemplate:
    """`sources` holds the checkpoint's templates by name, and `variables` its special tokens."""

    def __init__(self, sources: Mapping[str, str], variables: Mapping[str, object]) -> None:
        self._sources, self._variables = sources, variables
        self._variants: dict[bool, ChatTemplate] = {}

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def with_thinking(self, thinking: bool) -> "ChatTemplate":
        """The template with `enable_thinking` set. Those of most models ignore it."""
        if thinking not in self._variants:  # Kept, since compiling is slow.
            variables = {**self._variables, "enable_thinking": thinking}
            self._variants[thinking] = ChatTemplate(self._sources, variables)
        return self._variants[thinking]

    def render(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool) -> str:
        return self._compiled.render(
            self._variables,
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=add_generation_prompt,
        )

    @cached_property
    def _compiled(self) -> Template:
        if "default" not in self._sources:
            raise TemplateError(f"none of {sorted(self._sources)} is named 'default'")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_raise_exception,
            # Some templates always ask for the date, which would void the stored prefix each day.
            strftime_now=lambda form: "unknown",
            dict=_DictFactory(),
            namespace=_PublicNamespace,
        )
        return environment.from_string(self._sources["default"])


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _DictFactory:
    """Makes dictionaries without handing an untrusted template the class and its methods."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _PublicNamespace(Namespace):
    """Refuses private names, with which a template could give itself Python's special methods."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__({_public(name): value for name, value in dict(*args, **kwargs).items()})

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(_public(name), value)


def _public(name: str) -> str:
    if str(name).startswith("_"):
        raise SecurityError(f"a namespace cannot hold the private name {name!r}")
    return name


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike jinja2's own filter, it does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )

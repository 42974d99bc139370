"""Help in sections, so that a newcomer meets the few everyday options and commands first."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

# An option in none of these comes first, under "Options".
_OPTIONS = {
    "What to read": "whole passages parts passage_tokens pages exclude any_order embedder "
    "encoding max_tokens",
    "The answer": "system schema max_new_tokens temperature reasoning reasoning_budget "
    "hide_reasoning template_kwargs raw best_of steer steer_weight",
    "Speed and memory": "weights memory cache_memory draft threshold threads no_cache",
}
_SECTION_OF = {name: title for title, names in _OPTIONS.items() for name in names.split()}
_COMMANDS = {
    "Models": ("pull", "list", "rm", "default", "cache"),
    "Measuring and converting": ("check", "inspect", "bench", "convert"),
}

Sections = dict[str, list[tuple[str, str]]]


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: Sections = {title: [] for title in ("Arguments", "Options", *_OPTIONS)}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                usual = "Arguments" if param.param_type_name == "argument" else "Options"
                sections[_SECTION_OF.get(param.name or "", usual)].append(record)
        _write(sections, formatter)


class Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections: Sections = {title: [] for title in ("Commands", *_COMMANDS)}
        for name, command in self.commands.items():
            if not command.hidden:
                title = next((x for x, names in _COMMANDS.items() if name in names), "Commands")
                sections[title].append((name, command.get_short_help_str(formatter.width)))
        _write(sections, formatter)


def _write(sections: Sections, formatter: Any) -> None:
    for title, records in sections.items():
        if records:
            with formatter.section(title):
                formatter.write_dl(records)

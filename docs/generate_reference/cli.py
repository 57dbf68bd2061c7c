"""Renders cli.md from the Typer app."""

from collections.abc import Iterator

from typer.core import TyperArgument, TyperGroup, TyperOption
from typer.main import get_command

from modalbridge.cli import app

from .markdown import format_page, format_table, unwrap_text

INTRODUCTION = """# Command line

Run a command as `modalbridge COMMAND`, or in a checkout as `python3 start.py modalbridge COMMAND`.
Results go to stdout, and progress and warnings to stderr. The exit status is 0 on success, 2 for
invalid input, and 1 for any other failure."""
ENVIRONMENT_VARIABLES = {
    "MODALBRIDGE_CACHE": "Stage cache directory. Default: the user cache directory.",
    "MODALBRIDGE_CACHE_MAX_GB": "Size to which a run prunes the cache. Default: 20.",
    "MODALBRIDGE_CHECKPOINT_SECONDS": "Seconds between checkpoints. Default: 40.",
    "MODALBRIDGE_REPORT": "`0` skips `report.html` at the end of a run.",
    "MODALBRIDGE_TAPE": "`0` disables the tape, an optimization of built-in training steps.",
}


def render_page() -> str:
    """Return the page: each command with its parameters, then the environment variables."""
    variables = [(f"`{name}`", text) for name, text in ENVIRONMENT_VARIABLES.items()]
    return format_page(
        [
            INTRODUCTION,
            *_render_commands(),
            "## Environment variables",
            format_table(("Variable", "Description"), variables),
        ]
    )


def _render_commands() -> Iterator[str]:
    group = get_command(app)
    assert isinstance(group, TyperGroup)
    for name, command in group.commands.items():
        rows = [
            (f"`{_format_usage(parameter)}`", _describe_parameter(parameter))
            for parameter in command.params
            if isinstance(parameter, TyperArgument | TyperOption)
        ]
        yield f"## `{name}`"
        yield unwrap_text(command.help or "")
        yield format_table(("Parameter", "Description"), rows)


def _format_usage(parameter: TyperArgument | TyperOption) -> str:
    metavar = parameter.metavar or str(parameter.name).upper()
    if isinstance(parameter, TyperArgument):
        return metavar if parameter.required else f"[{metavar}]"
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {metavar}"


def _describe_parameter(parameter: TyperArgument | TyperOption) -> str:
    description = parameter.help or ""
    if parameter.default is not None and parameter.default is not False:
        description += f" Default: {parameter.default}."
    if parameter.multiple and "Repeatable" not in description:
        description += " Repeatable."
    if parameter.required and isinstance(parameter, TyperOption):
        description += " Required."
    return description

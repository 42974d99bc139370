"""The command line. Each command imports what it needs only once it runs, for a quick start."""

import functools
import gc
import os
import sys
import warnings
from typing import Annotated

import typer

import foveal
from foveal import system
from foveal.cli import cache, models
from foveal.cli.ask import ask
from foveal.cli.batch import batch
from foveal.cli.bench import bench
from foveal.cli.chat import listing
from foveal.cli.chat.command import chat as chat_command
from foveal.cli.check import check
from foveal.cli.console import note
from foveal.cli.convert import convert
from foveal.cli.help import Command, Group
from foveal.cli.inspect import inspect
from foveal.cli.progress import showing
from foveal.cli.serve import serve
from foveal.errors import FovealError

app = typer.Typer(
    cls=Group,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (ask, chat_command, serve, batch, check, inspect, bench, convert):
    app.command(cls=Command)(command)
app.command()(models.pull)
app.command("list")(models.show)
app.command("ls", hidden=True)(models.show)
app.command("rm")(models.remove)
app.command()(models.default)
app.add_typer(listing.app, name="chats")
app.add_typer(cache.app, name="cache")


def _kernel() -> str:
    from foveal import _native  # Not through foveal.ops, which imports torch.

    try:
        _native.choose_kernel()
    except ValueError as error:
        raise FovealError(str(error)) from None
    return _native.kernel()


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", "-v", help="Print the version and the kernel in use.")
    ] = False,
) -> None:
    """Read long documents with Hugging Face models, fast, on a CPU."""
    if version:
        print(f"foveal {foveal.__version__} ({_kernel()} kernel)")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> int:
    """Runs a command. A user's mistake gives one line and a non-zero exit."""
    # The libraries' advice is for programmers. These are read when they are imported.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # Their work is shown as steps.
    _start_quickly()
    system.prepare_output()
    note_once = functools.cache(note)  # Python forgets what it has shown at every `catch_warnings`.
    warnings.showwarning = lambda message, *_: note_once(f"warning: {message}")
    try:
        with showing():
            # On Windows, Typer would expand wildcards and variables in questions too.
            status = app(prog_name="foveal", standalone_mode=False, windows_expand_args=False)
            return int(status or 0)
    except FovealError as error:
        note(f"error: {error}")
        return 1
    except typer.TyperException as error:
        note(f"error: {error.format_message()} (see --help)")
        return 2
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except (MemoryError, OSError, RuntimeError) as error:
        if system.is_broken_pipe(error):  # The reader left, as `head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        if not _is_out_of_memory(error):
            raise
        note("error: out of memory; bound the cache with --memory, or use a shorter text")
        return 1


def _start_quickly() -> None:
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # NumPy's idle threads would spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # One text needs no threads.
    gc.set_threshold(10_000)  # Imports would set off hundreds of collections that free nothing.


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, RuntimeError) and "torch" in sys.modules:
        from foveal.ops.arrays import is_out_of_memory

        return is_out_of_memory(error)
    return system.is_out_of_memory(error)

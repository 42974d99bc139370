"""`foveal chats`, and the list that `/chats` shows too."""

import json
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from foveal.cli import options
from foveal.cli.console import note, printable, write
from foveal.cli.streaming import show_turns
from foveal.cli.wording import aligned, shortened
from foveal.errors import FovealError
from foveal.settings import counted

app = typer.Typer(help="List, show or delete saved chats.", rich_markup_mode=None)
_QUESTION_CHARACTERS = 40


@app.callback(invoke_without_command=True)
def root(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_chats()


@app.command("list")
def list_chats(as_json: options.Json = False) -> None:
    """List the saved chats, the newest first."""
    from foveal.cli.chat.folder import chats_folder

    if as_json:
        print(json.dumps({"folder": str(chats_folder()), "chats": _entries()}))
    else:
        write(printable("\n".join(listing())) + "\n", sys.stdout)


@app.command()
def show(name: Annotated[str, typer.Argument(metavar="NAME")]) -> None:
    """Print a chat as Markdown."""
    from foveal.cli.chat.folder import find, load

    show_turns(load(find(name)).turns, markdown=True)


@app.command("rm")
def remove(names: Annotated[list[str], typer.Argument(metavar="NAME...")]) -> None:
    """Delete chats."""
    from foveal.cli.chat.folder import delete, find, name_of

    for path in dict.fromkeys(map(find, names)):
        delete(path)
        note(f"Deleted {name_of(path)}.")


def listing() -> list[str]:
    from foveal.cli.chat.folder import chats_folder

    rows = []
    for entry in _entries():
        if "error" in entry:
            rows.append((entry["name"], "", "", entry["error"]))
            continue
        when = datetime.fromisoformat(entry["saved"]).strftime("%Y-%m-%d %H:%M")
        question = shortened(entry["question"], _QUESTION_CHARACTERS)
        rows.append((entry["name"], when, counted(entry["turns"], "turn"), question))
    return [f"{counted(len(rows), 'chat')} in {chats_folder()}", *aligned(rows)]


def _entries() -> list[dict[str, Any]]:
    from foveal.cli.chat.folder import name_of, saved_paths

    return [{"name": name_of(path), "file": str(path)} | _about(path) for path in saved_paths()]


def _about(path: Path) -> dict[str, Any]:
    from foveal.cli.chat.folder import explained, load

    try:
        chat = load(path)
        with explained("read", path):
            saved = datetime.fromtimestamp(int(path.stat().st_mtime)).astimezone()
    except FovealError as error:  # One damaged file must not hide the others.
        return {"error": str(error)}
    turns = chat.turns
    question = turns[0][0] if turns else ""
    return {
        "saved": saved.isoformat(),
        "model": chat.model,
        "turns": len(turns),
        "question": question,
    }

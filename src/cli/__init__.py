"""The `hexinfer` command. Results go to standard output, and all else to standard error."""

import io
import sys
from typing import Annotated

import typer

from ..domain import HexinferError
from .bench import bench
from .chat import chat
from .compare import compare
from .doctor import doctor
from .generate import generate
from .notes import show_notes
from .plan import plan
from .route import route
from .run_batch import run_batch
from .serve import serve
from .spelling import RespellingCommand

app = typer.Typer(
    help="Run Hugging Face language models, fast and exactly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, plan, doctor, bench, compare, serve, route, run_batch):
    app.command(cls=RespellingCommand)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from .. import __version__

        print(f"hexinfer {__version__}")
        raise typer.Exit


@app.callback()
def _own_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write any character
    show_notes()
    try:
        app(prog_name="hexinfer")
    except HexinferError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

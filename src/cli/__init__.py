"""The `hexinfer` command. Results go to standard output, and all else to standard error."""

import logging
import sys

import typer

from ..domain import HexinferError
from .bench import bench
from .doctor import doctor
from .generate import chat, generate
from .plan import plan
from .serve import ServeCommand, serve

app = typer.Typer(
    help="Run Hugging Face language models, fast and exactly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, plan, doctor, bench):
    app.command()(command)
app.command(cls=ServeCommand)(serve)


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    logging.getLogger("hexinfer").addHandler(handler)
    try:
        app(prog_name="hexinfer")
    except HexinferError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

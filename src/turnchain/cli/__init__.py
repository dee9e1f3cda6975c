"""The command line. It exits with 0 on success, 1 when a check fails, and 2 when it could not do the work."""

import sys

import typer

from turnchain.cli import chat, demo, inspection, output
from turnchain.errors import ContextOverflowError, IntegrityError, ReplayError, TurnchainError

app = typer.Typer(
    help="Conversations as values, fitted exactly to a llama.cpp model.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback's locals would show conversations and keys.
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    chat.chat,
    inspection.prompt,
    inspection.count,
    inspection.trim,
    inspection.show,
    inspection.verify,
    inspection.replay,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="turnchain")
    except (TurnchainError, OSError) as error:
        output.error(error, as_json="--json" in sys.argv)
        sys.exit(1 if isinstance(error, ContextOverflowError | IntegrityError | ReplayError) else 2)

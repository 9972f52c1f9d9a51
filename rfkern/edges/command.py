"""The `rfkern` command."""

import argparse
import re
import sys
from collections.abc import Sequence

from ..version import __version__
from . import check_command, sample_command, serve_command, tune_command

_COMMANDS = {
    "sample": (sample_command, "sample a model and write a PNG"),
    "tune": (tune_command, "fit a method of few network calls to a model"),
    "check": (check_command, "test and time the back ends that this machine has"),
    "serve": (serve_command, "serve a model over HTTP"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rfkern", description="Sample rectified flows.")
    parser.add_argument("--version", action="version", version=f"rfkern {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.add_argument(
            "--traceback", action="store_true", help="show where an error came from"
        )
    # argparse would take `-1,0` for a flag, but not once it has a space in it.
    words = [
        re.sub(r"^(-[\d.]+[,e].*)", r"\1 ", w) for w in (sys.argv[1:] if argv is None else argv)
    ]
    arguments = parser.parse_args(words)
    try:
        return _COMMANDS[arguments.command][0].run(arguments)
    except (ValueError, TypeError, OSError, ImportError, FloatingPointError) as error:
        if arguments.traceback:
            raise
        print(f"rfkern {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

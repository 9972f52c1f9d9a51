"""`rfkern serve`: an engine over HTTP."""

import argparse
import os
from functools import partial
from pathlib import Path

from ..features.engine import Engine
from ..runtime.runner import Compile
from .arguments import (
    METHODS,
    add_method_arguments,
    add_model_arguments,
    flow_and_shape,
    method_and_steps,
    positive,
    shape,
)
from .extras import needs_extra
from .models import imported
from .serving.api import Api, Floats, Labels

_COMPILE: dict[str, Compile] = {"no": False, "graph": "graph", "yes": True}
_LIMITS = {
    "--max-batch": (32, "samples in a network call"),
    "--max-queue": (1024, "samples that may wait"),
    "--max-samples": (Api.max_samples, "samples in a request"),
    "--max-steps": (Api.max_steps, "steps of a request"),
    "--max-body": (Api.max_body, "bytes of a request"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_method_arguments(parser)
    add = parser.add_argument_group("the model's interface").add_argument
    each = partial(add, action="append", default=[])
    each("--cond", type=floats, metavar="NAME[=SHAPE]", help="numbers that a request must give")
    each(
        "--label", type=labels, metavar="NAME=COUNT[:SHAPE]", help="integers below COUNT, likewise"
    )
    each("--also-shape", type=shape, metavar="SHAPE", help="a further shape to offer")
    add("--decode", metavar="MODULE:FUNCTION", help="applied to batches of finished samples")
    add(
        "--compile",
        nargs="?",
        choices=_COMPILE,
        const="yes",
        default="no",
        help="compile the network and capture it, or with `graph` only capture it",
    )
    add("--unchecked", action="store_true", help="accept a network whose rows affect each other")

    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="by default %(default)s; any other needs a token")
    add("--port", type=int, default=8000, help="by default %(default)s; 0 takes a free one")
    add("--token-file", type=Path, help="holds the bearer token; by default $RFKERN_TOKEN does")
    add("--access-log", action="store_true", help="print a line for each request")
    for flag, (default, meaning) in _LIMITS.items():
        add(flag, type=positive, default=default, metavar="N", help=f"{meaning}: {default:,}")
    seconds = partial(add, type=float, metavar="SECONDS")
    seconds("--timeout", default=Api.timeout, help="that a request may take: %(default)g")
    seconds("--drain", default=25.0, help="that requests get after SIGTERM: %(default)g")


def floats(text: str) -> tuple[str, Floats]:
    name, _, sizes = text.partition("=")
    return name.strip(), Floats(shape(sizes) if sizes else ())


def labels(text: str) -> tuple[str, Labels]:
    name, _, rest = text.partition("=")
    count, _, sizes = rest.partition(":")
    return name.strip(), Labels(positive(count), shape(sizes) if sizes else ())


def run(arguments: argparse.Namespace) -> int:
    with needs_extra("serve", "Serving"):
        from .serving.server import serve

    method, steps = method_and_steps(arguments)
    if steps > arguments.max_steps:
        raise ValueError(f"--steps is {steps:,}, which is past --max-steps.")
    api = Api(
        cond=dict([*arguments.cond, *arguments.label]),
        methods=METHODS if method in METHODS.values() else METHODS | {"tuned": method},
        shapes=arguments.also_shape,
        max_samples=arguments.max_samples,
        max_steps=arguments.max_steps,
        max_body=arguments.max_body,
        timeout=arguments.timeout,
        token=_token(arguments.token_file),
    )
    serve(
        partial(_engine, arguments, api),
        api,
        host=arguments.host,
        port=arguments.port,
        drain=arguments.drain,
        access_log=arguments.access_log,
    )
    return 0


def _token(file: Path | None) -> str | None:
    """Never an argument, which any user of the machine could read."""
    if file is not None:
        return file.expanduser().read_text(encoding="utf-8-sig").strip()
    token = os.environ.get("RFKERN_TOKEN")
    return None if token is None else token.strip()


def _engine(arguments: argparse.Namespace, api: Api) -> Engine:
    (flow, one), (method, steps) = flow_and_shape(arguments), method_and_steps(arguments)
    decode = None if arguments.decode is None else imported(arguments.decode, "--decode")
    try:
        return Engine(
            flow,
            one,
            arguments.max_batch,
            steps=steps,
            method=method,
            compile=_COMPILE[arguments.compile],
            example=api.example(flow.placement()[0]),
            decode=decode,
            max_queue=arguments.max_queue,
            max_groups=1 + len(api.shapes),
            check=not arguments.unchecked,
            backend=arguments.backend,
        )
    except (TypeError, ValueError) as error:
        hints = {
            "argument": "Declare each of the network's arguments with --cond or --label.",
            "which cond lacks": "Declare it with --cond or --label.",
            "check=False": "Here those are --max-batch 1 and --unchecked.",
        }
        for words, hint in hints.items():
            if words in str(error):
                raise ValueError(f"{str(error).rstrip('.')}. {hint}") from error
        raise

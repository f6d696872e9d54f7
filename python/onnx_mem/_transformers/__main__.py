"""`python -m onnx_mem._transformers NAME [TOKENS]` prints the path of the cached export."""

import argparse
import sys

from .._errors import ExportError
from .cache import cached_export
from .request import Request

_REFUSED = 2


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m onnx_mem._transformers")
    parser.add_argument("name")
    parser.add_argument("length", nargs="?", type=int, metavar="tokens")
    # The options are those that the program passes.
    for name, kind in (("tokens", int), ("resolution", _shape), ("task", str), ("batch", int)):
        parser.add_argument(f"--{name}", type=kind, help=argparse.SUPPRESS)
    parser.add_argument("--input", action="append", default=[], help=argparse.SUPPRESS)
    for name in ("trust-remote-code", "refuse-on-stdout"):
        parser.add_argument(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    request = Request(
        given.name,
        given.tokens if given.length is None else given.length,
        given.resolution or (),
        given.task or "",
        given.trust_remote_code,
        given.batch or 0,
        {name: _shape(shape) for name, _, shape in (each.rpartition(":") for each in given.input)},
    )
    try:
        print(cached_export(request))
    except ExportError as error:
        print(error, file=sys.stdout if given.refuse_on_stdout else sys.stderr)
        return _REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

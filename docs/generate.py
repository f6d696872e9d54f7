"""Writes the reference pages that come from the program and the Python package: generate.py BINARY."""

import dataclasses
import inspect
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).resolve().parent
NOTICE = "<!-- Written by docs/generate.py. Run ./dev docs to update it. -->\n\n"


def printed(binary: Path, *arguments: str) -> str:
    return subprocess.run([binary, *arguments], capture_output=True, encoding="utf-8", check=True).stdout


def own_options(text: str, main: str) -> str:
    """A command's help, with the options that the main command also takes given by name only."""
    head, _, rest = re.sub(r"\n--version prints.*", "", text, flags=re.DOTALL).partition("\n\n")
    entries = re.findall(r"^  --.*\n(?:    .*\n)*", rest, re.MULTILINE)
    shared = [f"`{entry.split()[0]}`" for entry in entries if entry in main]
    usage = rest[: match.start()] if (match := re.search(r"^\w+:\n  --", rest, re.MULTILINE)) else rest
    own = "".join(entry for entry in entries if entry not in main)
    block = f"{head}\n\n```text\n{(usage + own).strip()}\n```\n"
    return block + (f"\nIt also takes {', '.join(shared)}.\n" if shared else "")


def commands_page(binary: Path) -> str:
    main = printed(binary, "--help-all")
    names = re.findall(r"^  (\w+)  ", main.partition("Commands")[2].partition("\n\n")[0], re.MULTILINE)
    sections = "".join(f"\n## {name}\n\n{own_options(printed(binary, name, '--help-all'), main)}" for name in names)
    return f"# Commands and options\n\n```text\n{main}```\n{sections}"


def catalogue_page(binary: Path) -> str:
    table = printed(binary, "devices", "--format", "markdown")
    return f"# Device catalogue\n\n[Devices](devices.md) explains the columns, and how to add your own.\n\n{table}"


def members(kind: type) -> Iterator[str]:
    if dataclasses.is_dataclass(kind):
        yield from (f"{field.name}: {field.type}" for field in dataclasses.fields(kind) if field.name[0] != "_")
    for name, member in vars(kind).items():
        if name[0] != "_" and isinstance(member, property):
            yield f"{name}: {inspect.signature(member.fget or kind).return_annotation}"
        elif name[0] != "_" and inspect.isfunction(member):
            yield name + signature_of(member)


def signature_of(function: object) -> str:
    assert callable(function)
    return re.sub(r"(: |-> )'([^']*)'", r"\1\2", str(inspect.signature(function)))


def python_page() -> str:
    sys.path.insert(0, str(DOCS.parent / "python"))
    import onnx_mem

    text = "# Python API\n\n[The Python package](python.md) has the rules behind these names.\n"
    for name in sorted(onnx_mem.__all__, key=lambda name: (name[0].isupper(), name)):
        member = getattr(onnx_mem, name)
        code = "\n".join(members(member)) if inspect.isclass(member) else name + signature_of(member)
        text += f"\n## {name}\n\n{inspect.getdoc(member)}\n" + (f"\n```text\n{code}\n```\n" if code else "")
    return text


def pages(binary: Path) -> dict[str, str]:
    made = {
        "commands.md": commands_page(binary),
        "catalogue.md": catalogue_page(binary),
        "python-api.md": python_page(),
    }
    return {name: NOTICE + text for name, text in made.items()}


if __name__ == "__main__":
    for page, content in pages(Path(sys.argv[1])).items():
        (DOCS / "reference" / page).write_text(content, encoding="utf-8")

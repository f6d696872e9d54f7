"""Runs the commands in docs/recipes.md, and holds them to the output that the page shows."""

import re
import shlex
import subprocess

import pytest
from program import BINARY, ROOT


def recipes() -> list[tuple[list[str], str]]:
    """The commands of each `sh` block, with the `text` block that follows it, if one does."""
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    found = []
    for (language, script), (next_language, shown) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        commands = [line for line in script.replace("\\\n", " ").splitlines() if line.startswith("onnx-mem ")]
        if language == "sh" and commands:
            found.append((commands, shown if next_language == "text" else ""))
    assert found, "the page has no recipes"
    return found


@pytest.mark.parametrize(("commands", "shown"), [pytest.param(*recipe, id=recipe[0][0]) for recipe in recipes()])
def test_a_recipe_prints_what_the_page_shows(commands: list[str], shown: str) -> None:
    output = ""
    for command in commands:
        _, *arguments = shlex.split(command, comments=True)
        process = subprocess.run([BINARY, *arguments], cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
        assert process.returncode in (0, 1), process.stderr
        output += process.stdout
    assert [line for line in shown.splitlines() if line.strip() not in output] == [], output

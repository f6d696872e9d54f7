"""The manual and the README show what the program does today. It runs in the environment of `./dev frameworks`."""

import json
import re
import runpy

import pytest
from examples import BINARY, ROOT, examples_of, is_shown_right, outputs_of, run

DOCS = ROOT / "docs"
MANUAL = [
    DOCS / "index.md",
    *(page for part in ("start", "guides", "concepts") for page in sorted((DOCS / part).glob("*.md"))),
]
MOST_WORDS = 7000
WITH_EXAMPLES = [page for page in (ROOT / "README.md", *MANUAL, ROOT / "samples" / "kaggle.ipynb") if examples_of(page)]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_each_example_prints_what_is_shown(page, tmp_path):
    examples = examples_of(page)
    for example, output in zip(examples, outputs_of(examples, tmp_path), strict=True):
        assert example.shown is None or is_shown_right(example.shown, output), f"{example.code}\nprints:\n{output}"


def test_a_stale_or_incomplete_output_is_noticed():
    assert is_shown_right("a\n...\nd\n", "a\nb\nc\nd\n")
    assert not is_shown_right("a\n...\nd\n", "a 2\nd\n")
    assert not is_shown_right("a\nd\n", "a\nb\nd\n")


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(DOCS / "generate.py"))["pages"](BINARY)
    stale = [name for name, text in pages.items() if (DOCS / "reference" / name).read_text(encoding="utf-8") != text]
    assert stale == [], "run ./dev docs"


def test_every_field_of_the_json_is_documented():
    page = (DOCS / "reference" / "output.md").read_text(encoding="utf-8")
    advice = json.loads(
        run([BINARY, "fit", "samples/unet.onnx", "--batch=512", "--device=t4", "--format=json"], ROOT, (0,))
    )
    fields = {*advice, *advice["changes"][0], *advice["result"], *advice["result"]["devices"][0]} - {"schema"}
    assert sorted(field for field in fields if f"`{field}`" not in page) == []


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_lead_to_files(name):
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / name).read_text(encoding="utf-8"))
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []


def test_the_manual_is_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= MOST_WORDS

"""The docs' examples print what their pages say, and their links lead somewhere."""

import contextlib
import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

DOCS = ROOT / "docs"
PAGES = sorted(str(page.relative_to(DOCS)) for page in DOCS.glob("*/*.md"))
LONG_PAGES = {"tutorials/bring-up-a-backend.md"}
# These need processes or fixtures of their own, and run beside their features' tests.
TESTED_ELSEWHERE = {
    "how-to/data-parallel.md",
    "how-to/hugging-face.md",
    "how-to/lightning.md",
    "how-to/torch-compile.md",
    "reference/torch-xla.md",
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)


def blocks(page):
    """Each block's language and text, and the output that the page shows for it."""
    return BLOCK.findall((DOCS / page).read_text())


def has_examples(page):
    return any(language in ("python", "console") for language, _, _ in blocks(page))


def run_console(text):
    """Runs each line that starts with a dollar sign. In the output, three dots match anything."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "CLONE": str(ROOT)}
    for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        command, shown = entry.split("\n", 1)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        output = subprocess.run(command, shell=True, env=environment, timeout=300, **pipes).stdout
        assert doctest.OutputChecker().check_output(shown, output, doctest.ELLIPSIS), output


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.in_turns] if page in LONG_PAGES else [])
        for page in PAGES
        if has_examples(page) and page not in TESTED_ELSEWHERE
    ],
)
def test_a_pages_examples(page, capsys, tmp_path):
    """Follows the page as a reader would. A block that starts with a file's name is saved."""
    variables = {"__name__": "__main__"}
    with contextlib.chdir(tmp_path):
        for language, text, shown in blocks(page):
            if file := re.match(r"# (\w+\.\w+)\n", text):
                Path(file[1]).write_text(text)
            elif language == "console":
                run_console(text)
            elif language == "python":
                exec(text, variables)
                assert capsys.readouterr().out == shown


def links(file):
    """Those within the repository, each as a path and the name of a heading."""
    for target in re.findall(r"\]\(([^)]+)\)", BLOCK.sub("", file.read_text())):
        if "://" not in target:
            path, _, heading = target.partition("#")
            yield (file.parent / path).resolve() if path else file, heading


def headings(file):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", file.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = [
        f"{file}: {path}#{heading}"
        for file in [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]
        for path, heading in links(file)
        if not path.exists() or (heading and heading not in headings(path))
    ]
    assert not broken


def test_the_index_lists_every_page():
    listed = {path for path, _ in links(DOCS / "README.md")}
    assert [page for page in PAGES if (DOCS / page).resolve() not in listed] == []

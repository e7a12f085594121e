"""The manual's Python examples, its links, and the names that the migration guide promises."""

import inspect
import re
from pathlib import Path

import pytest

from mooncake.engine import TransferEngine
from mooncake.store import MooncakeDistributedStore, MooncakeHostMemAllocator
from support import run, script

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["../README.md", "python.md"])
def test_the_python_examples_run(page):
    examples = re.findall(r"(?s)```python\n(.*?)```", (DOCS / page).read_text("utf-8"))
    assert examples
    result = run(*script("\n".join(examples)))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", [*DOCS.parent.glob("*.md"), *DOCS.glob("*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if section:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert section in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("owner", [MooncakeDistributedStore, MooncakeHostMemAllocator, TransferEngine])
def test_the_migration_guide_lists_exactly_the_calls_that_exist(owner):
    rows = re.search(rf"\| `{owner.__name__}` (.*\n(\| \|.*\n)*)", (DOCS / "migrating.md").read_text("utf-8"))
    calls = {name for name, _ in inspect.getmembers(owner, inspect.isfunction) if name[0] != "_"}
    assert set(re.findall(r"`(\w+)`", rows[1])) == calls

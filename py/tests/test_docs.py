"""The manual's examples, and the names that the migration guide promises."""

import inspect
import re
from pathlib import Path

import pytest

from mooncake.engine import TransferEngine
from mooncake.store import MooncakeDistributedStore, MooncakeHostMemAllocator
from support import run, script

DOCS = Path(__file__).parents[2] / "docs"


def test_the_manuals_examples_run():
    examples = re.findall(r"(?s)```python\n(.*?)```", (DOCS / "python.md").read_text("utf-8"))
    assert examples
    result = run(*script("\n".join(examples)))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("owner", [MooncakeDistributedStore, MooncakeHostMemAllocator, TransferEngine])
def test_the_migration_guide_lists_exactly_the_calls_that_exist(owner):
    rows = re.search(rf"\| `{owner.__name__}` (.*\n(\| \|.*\n)*)", (DOCS / "migrating.md").read_text("utf-8"))
    calls = {name for name, _ in inspect.getmembers(owner, inspect.isfunction) if name[0] != "_"}
    assert set(re.findall(r"`(\w+)`", rows[1])) == calls

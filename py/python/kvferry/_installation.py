"""Mooncake and the drop-in both own the `mooncake` directory, and pip lets one overwrite the other."""

import json
import shlex
import sys
from importlib.metadata import Distribution, distributions
from pathlib import Path

_DROP_IN = "kvferry-mooncake"


def clash(folder: Path) -> str | None:
    """What is wrong and how to mend it, if both are installed in this `site-packages`."""
    installed = {found.name: found for found in distributions(path=[str(folder)])}
    drop_in = installed.pop(_DROP_IN, None)
    if drop_in is None:
        return None
    rivals = sorted(name for name, found in installed.items() if _owns_the_engine(found))
    leftovers = sorted(
        str(path) for name in ("engine", "store") for path in folder.glob(f"mooncake/{name}*.so")
    )
    if not rivals and not leftovers:
        return None
    pip = [sys.executable, "-m", "pip"]
    remove = [*pip, "uninstall", "--yes", *rivals] if rivals else ["rm", *leftovers]
    # Uninstalling takes the files that both have.
    restore = [*pip, "install", "--force-reinstall", "--no-deps", _source(drop_in)]
    return (
        f"{_DROP_IN} and Mooncake itself are both installed in {folder / 'mooncake'}, where Mooncake's "
        f"libraries hide kvferry. To keep kvferry, run:\n  {shlex.join(remove)} && {shlex.join(restore)}"
    )


def _owns_the_engine(found: Distribution) -> bool:
    return any(line.startswith("mooncake/engine.") for line in (found.read_text("RECORD") or "").splitlines())


def _source(drop_in: Distribution) -> str:
    """Where pip got it."""
    origin = json.loads(drop_in.read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return f"{_DROP_IN}=={drop_in.version}"
    url: str = origin["url"]
    if checkout := origin.get("vcs_info"):
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url

"""Real engines on the CPU. `make test-engines` installs them and runs these tests."""

import pytest

import cpu_lab
from completions import Reference


def pytest_sessionstart():
    cpu_lab.require_isolation()


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with cpu_lab.Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="session")
def reference(lab):
    """vLLM with no connector."""
    return Reference(lab.vllm(None, lab.environment()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (lab := item.funcargs.get("lab")):
        for log in sorted(lab.folder.glob("*.log")):
            lines = [line for line in log.read_text(errors="replace").splitlines() if " INFO " not in line]
            lines = [line for line in lines if not line.startswith("INFO:")]
            report.sections.append((str(log), "\n".join(lines[-25:])))
    return report

"""The store over TLS"""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from versus import lab, store
from versus.lab import Plan
from versus.libraries import KVFERRY, MOONCAKE, OURS, Library
from versus.results import Results, turns
from versus.workload import MIB, PAGED_VALUES, Sizes

_ENCRYPTED = f"{KVFERRY} with TLS"
_COLUMNS = [_ENCRYPTED, KVFERRY, MOONCAKE]
_SIZES = Sizes(pool=1024 * MIB)


def _make_certificates(folder: Path) -> None:
    def issue(name: str, *words: str) -> None:
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        request = ["openssl", "req", "-x509", *key, "-subj", f"/O={name}", "-out", f"{name}.crt", *words]
        subprocess.run(request, cwd=folder, capture_output=True, check=True)

    issue("ca")
    issue("tls", "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE")


def measure(plan: Plan, results: Results) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _make_certificates(Path(folder))
        libraries = {_ENCRYPTED: Library(KVFERRY, settings={"KVFERRY_TLS_DIR": folder}), KVFERRY: OURS}
        libraries |= {peer.name: peer for peer in plan.peers}
        for column, library in turns("tls, wire", plan.rounds, libraries):
            with lab.opened(plan, library, "wire", _SIZES) as it:
                client = it.store()
                # The first puts after the pool's warm-up are slow for every library.
                client.call(store.Client.bulk, PAGED_VALUES)
                for figure in client.call(store.Client.bulk, PAGED_VALUES):
                    results.row("wire", figure.case, figure.unit).add(column, figure.rate)


def markdown(results: Results) -> list[str]:
    return results.tables(["Unit", *_COLUMNS], lambda row: [row.unit, *map(row.cell, _COLUMNS)], labels=2)


def misses(results: Results) -> Iterator[str]:
    for row in results.rows:
        if MOONCAKE in row.samples and row[_ENCRYPTED] <= row[MOONCAKE]:
            yield f"{row.case}: with TLS it is no faster than Mooncake without"

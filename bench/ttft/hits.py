"""Real vLLM on the CPU: the first token of a prompt that the store lacks, and then of one that it has."""

import argparse
import asyncio
import os
import sys
import time
from pathlib import Path
from typing import Any

from cpu_lab import VLLM_PYTHON, Lab, Server, command, kvferry_config, require_isolation, wait_until
from ttft import OVER_TCP, load, report

# The memory is another process's, so that no library can serve a hit from its own.
_LENDER = """
import signal, sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
if store.setup("127.0.0.1", "P2PHANDSHAKE", 2 << 30, 16 << 20, "tcp", "", sys.argv[1]) == 0:
    print("lending", flush=True)
    signal.pause()
"""
# Saves go on in the background, and no metric of their end is common to the connectors.
_SAVE_SECONDS = 1.5


def measure(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    require_isolation()
    os.environ.update(OVER_TCP)
    with Lab(folder) as lab:
        servers = {}
        if options.mooncake:
            program = options.mooncake / "mooncake/mooncake_master"
            servers["Mooncake"] = _on_mooncake(lab, program, lab.environment(options.mooncake))
        drop_in = lab.environment("kvferry", "mooncake")
        servers["kvferry, as mooncake"] = _on_mooncake(lab, command("mooncake_master"), drop_in)
        master = lab.master()
        lab.node(master, "2GiB")
        transfer = kvferry_config("kv_both", master=master.address)
        servers["kvferry.vllm"] = lab.vllm(transfer, lab.environment("kvferry"))
        for server in servers.values():
            _miss_and_hit(server.ready("/health"), 257)
        # In turns, so that a noisy minute costs them all alike.
        samples: dict[str, list[tuple[float, float]]] = {name: [] for name in servers}
        for index in range(options.prompts):
            print(f"prompt {index + 1} of {options.prompts}", file=sys.stderr)
            for name, server in servers.items():
                samples[name].append(_miss_and_hit(server, options.tokens))
    rows = [
        {"name": row, "columns": {name: report.column([it[n] for it in samples[name]]) for name in servers}}
        for n, row in enumerate(["miss", "hit"])
    ]
    note = (
        f"Real vLLM on one CPU thread, SmolLM2-135M in float32, {options.tokens} tokens, over loopback TCP."
    )
    return {"note": note, "cases": rows}


def _on_mooncake(lab: Lab, program: str | Path, env: dict[str, str]) -> Server:
    master = lab.mooncake_master(program)
    lender = lab.start("lender", lab.port(), VLLM_PYTHON, "-c", _LENDER, master.address, env=env)
    wait_until(lambda: "lending" in lender.log, f"a lender; see its log in {lab.folder}", 120)
    return lab.vllm_on_mooncake_store(master, env, lend=False)


def _miss_and_hit(server: Server, tokens: int) -> tuple[float, float]:
    endpoint, prompt = load.Endpoint(server.url, "model"), load.random_prompt(tokens)

    async def ask() -> float:
        async with endpoint.session() as session:
            return 1000 * await endpoint.first_token(session, prompt, 1)

    def loaded() -> float:
        return server.metric("vllm:prompt_tokens_by_source_total", 'source="external_kv_transfer"')

    before, miss = loaded(), asyncio.run(ask())
    time.sleep(_SAVE_SECONDS)
    hit, expected = asyncio.run(ask()), (tokens - 1) // 128 * 128
    wait_until(lambda: loaded() - before >= expected, f"{server.url} to count a hit of {expected} tokens", 10)
    return miss, hit

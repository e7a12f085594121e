"""Every command line that the README, the manual or a `--help` shows, run on test hosts."""

import functools
import json
import re
import shlex
from importlib.metadata import distribution
from pathlib import Path

import pytest

import namespaces
import reports
from support import Processes, command, run

CHECKOUT = Path(__file__).parents[2]
PROGRAMS = [
    entry.name for name in ("kvferry", "kvferry-mooncake") for entry in distribution(name).entry_points
]
SERVERS = r"kvferry-master|kvferry node|kvferry-proxy|mooncake_|mc_store|.*\btarget\b"
#: These can only be refused here, each in these words.
NEED_RDMA = {"--transport rdma": "RDMA, which is required", "qualify .*--gpu": "it has no RDMA"}
#: Added so that a benchmark is over soon.
BRIEFLY = {
    r"transfer_bench($| --| initiator)": "--duration=20ms",
    r"transfer_engine_bench --segment_id": "--duration=1",
}


@functools.cache
def help_texts():
    texts = {name: run(command(name), "--help").stdout for name in PROGRAMS}
    for name, text in list(texts.items()):
        for subcommand in re.findall(
            r"(?m)^  (?!help)(\w+)", text.partition("Commands:")[2].partition("\n\n")[0]
        ):
            texts[f"{name} {subcommand}"] = run(command(name), subcommand, "--help").stdout
    return texts


def commands_in(text):
    lines = (
        shlex.split(line, comments=True) for line in re.findall(r"(?m)^ *([\w-]+.*)", text) if "'" not in line
    )
    return [shlex.join(words) for words in lines if words[0] in PROGRAMS]


def examples_in_help(text):
    return commands_in(re.split(r"Examples?:", text + "Example:", maxsplit=1)[1])


def examples():
    pages = "".join(path.read_text("utf-8") for path in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")])
    lines = commands_in("".join(re.findall(r"(?s)```sh\n(.*?)```", pages)).replace("\\\n", ""))
    return sorted({*lines, *(line for text in help_texts().values() for line in examples_in_help(text))})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A running cluster with the manual's files, and an idle host. Gives how an example is run on that."""
    folder = tmp_path_factory.mktemp("site")
    with namespaces.lan(4) as (idle, *hosts), Processes() as processes:
        master = hosts[0]
        processes.listening(*master.prefix, command("kvferry-master"))
        processes.etcd(folder, [(master.at(2379), master.at(2380))], master.prefix)
        leader = processes.start(*master.prefix, command("kvferry-master"), "--port=0", "--etcd", master.ip)
        leader.expect("lead")
        for host in hosts:
            processes.lending(*host.prefix, command("kvferry"), "node", "--master", master.ip, "--lend=64MiB")
            processes.start(*host.prefix, command("transfer_bench"), "target").expect(":50060")
        for name in ("mooncake", "host-a", "host-b"):
            reports.save(
                folder / f"{name}.json", {"master_server_address": master.at(50051), "protocol": "tcp"}
            )
        (folder / "quotas.yaml").write_text("version: 1\ntenants:\n  - name: team-a\n    quota: 1GB\n")
        prompts = ({"hash_ids": [0, *range(turn % 7 * 20 + 1, turn % 7 * 20 + 20)]} for turn in range(50))
        (folder / "conversation_trace.jsonl").write_text("\n".join(map(json.dumps, prompts)))
        here = {
            r"cache-master|other-host|etcd-\d|\b[pd]\d\b": master.ip,
            "host-a host-b host-c": " ".join(host.ip for host in hosts),
            "/nvme": str(folder),
            r"\d+(Gi|Ti|G)B\b": "256MiB",
            "100Gb/s": "1Mb/s",
            r"--batch \d{4}": "--batch 4",
            "--tokens 8192": "--tokens 256",
        }

        def words(line):
            for theirs, ours in here.items():
                line = re.sub(theirs, ours, line)
            name, *rest = shlex.split(line)
            flags = [flag for pattern, flag in BRIEFLY.items() if re.match(pattern, line)] * (
                "--duration" not in line
            )
            return [
                *idle.prefix,
                "env",
                "-C",
                folder,
                "-u",
                "KVFERRY_TRANSPORT",
                command(name),
                *rest,
                *flags,
            ]

        yield words


@pytest.mark.parametrize("name", help_texts())
def test_every_help_has_an_example(name):
    assert any(line.startswith(name) for line in examples_in_help(help_texts()[name]))


@pytest.mark.parametrize("line", examples())
def test_an_example_runs(site, processes, line):
    if refusal := next((it for pattern, it in NEED_RDMA.items() if re.search(pattern, line)), None):
        result = run(*site(line))
        assert result.returncode != 0
        assert refusal in result.stdout + result.stderr
    elif re.match(SERVERS, line):
        processes.start(*site(line)).expect(r"listening on| lends |:50060")
    else:
        is_for_a_tenant = line.startswith("kvferry token --tenant")
        result = run(
            *site(line), **({"KVFERRY_TOKEN": "a-cluster-token-0123456789"} if is_for_a_tenant else {})
        )
        assert result.returncode == 0, result.stdout + result.stderr

"""`mooncake_master`: kvferry's master behind Mooncake's flags."""

import sys
from collections.abc import Sequence

from kvferry import _commands

_HELP = """\
Runs kvferry's master with Mooncake's flags, written --name=value or --name value.

  --rpc_port, --port              the port to listen on (50051)
  --rpc_address                   the address to listen on (all)
  --default_kv_lease_ttl          how long a lookup keeps a key from eviction, in ms or with a unit (10s)
  --default_kv_soft_pin_ttl       how long a soft pin lasts, in ms or with a unit (30m)
  --client_ttl, --client_active_ttl_sec
                                  how long a node may be silent before it is expelled, in seconds (10)

Other flags are ignored with a warning.

Example:
  mooncake_master --port 50051 --default_kv_lease_ttl=5000"""

#: kvferry-master's option for each flag, and the unit of a bare number. A later row wins over an earlier.
_OPTIONS = {
    "port": ("--port", ""),
    "rpc_port": ("--port", ""),
    "rpc_address": ("--host", ""),
    "default_kv_lease_ttl": ("--lease", "ms"),
    "default_kv_soft_pin_ttl": ("--soft-pin", "ms"),
    "client_ttl": ("--node-ttl", "s"),
    "client_active_ttl_sec": ("--node-ttl", "s"),
}


def _parse(words: Sequence[str]) -> dict[str, str]:
    """Reads gflags' spellings. A flag without a value is a boolean."""
    flags, rest = {}, list(words)
    while rest:
        word = rest.pop(0)
        if not word.startswith("-"):
            sys.exit(f"mooncake_master: {word!r} is not a flag; see --help")
        name, equals, value = word.lstrip("-").partition("=")
        if not equals and rest and not rest[0].startswith("-"):
            value = rest.pop(0)
        flags[name.replace("-", "_")] = value
    return flags


def main() -> int:
    flags = _parse(sys.argv[1:])
    if flags.keys() & {"help", "h"}:
        print(_HELP)
        return 0
    if "version" in flags:
        return _commands.master(["mooncake_master", "--version"])
    if flags.get("rpc_port") == "0":
        del flags["rpc_port"]
    if ignored := [name for name in flags if name not in _OPTIONS]:
        print(f"mooncake_master: ignoring flags that mean nothing to kvferry: {ignored}", file=sys.stderr)
    options = {
        option: flags[name] + (unit if flags[name].isdigit() else "")
        for name, (option, unit) in _OPTIONS.items()
        if name in flags
    }
    return _commands.master(["mooncake_master", *(f"{option}={value}" for option, value in options.items())])

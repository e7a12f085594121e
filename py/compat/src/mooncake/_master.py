"""`mooncake_master`: kvferry's master behind Mooncake's flags."""

import contextlib
import functools
import os
import sys

from kvferry import _commands
from mooncake import _command, _http, _settings
from mooncake._flags import Flags, read_config
from mooncake._records import Records

_PROGRAM = "mooncake_master"
_HELP = """\
Runs kvferry's master with Mooncake's flags, written --name=value or --name value.

  --rpc_port, --port              the port to listen on (50051)
  --rpc_address                   the address to listen on (all)
  --default_kv_lease_ttl          how long a lookup keeps a key from eviction, in ms or with a unit (10s)
  --default_kv_soft_pin_ttl       how long a soft pin lasts, in ms or with a unit (30m)
  --client_ttl, --client_active_ttl_sec
                                  how long a node may be silent before it is expelled, in seconds (10)
  --enable_http_metadata_server   also keep the addresses of engines by name
  --http_metadata_server_host, --http_metadata_server_port
                                  where to serve those (all, 8080)
  --metrics_host, --metrics_port  where to serve the live page and /metrics (as --rpc_address, 9003)
  --enable_ha                     take turns with the other masters that name the same etcd and cluster
  --etcd_endpoints, --ha_backend_connstring
                                  the members of that etcd, with semicolons between them
  --cluster_id                    the cluster's name in it (MC_STORE_CLUSTER_ID, or mooncake_cluster)
  --ha_leader_lease_ttl_sec       how long the leader may be silent before a standby takes over (5)
  --config_path                   a JSON or YAML file of these flags; the command line wins
  --flagfile                      a file with one flag on each line

Other flags are ignored with a warning.

Example:
  mooncake_master --port 50051 --default_kv_lease_ttl=5000"""

#: kvferry-master's option for each flag, and the unit of a bare number. A later row wins over an earlier.
_OPTIONS = {
    "rpc_address": ("--host", ""),
    "metrics_host": ("--admin-host", ""),
    "default_kv_lease_ttl": ("--lease", "ms"),
    "default_kv_soft_pin_ttl": ("--soft-pin", "ms"),
    "client_ttl": ("--node-ttl", "s"),
    "client_active_ttl_sec": ("--node-ttl", "s"),
}
_VALUED = [
    *_OPTIONS,
    "port",
    "rpc_port",
    "config_path",
    "etcd_endpoints",
    "ha_backend_connstring",
    "ha_backend_type",
    "ha_leader_lease_ttl_sec",
    "cluster_id",
    "metrics_port",
    "http_metadata_server_host",
    "http_metadata_server_port",
]


def main() -> int:
    # A warning of the metadata server's would otherwise start the log at a library's level.
    os.environ["KVFERRY_LOG"] = os.environ.get("KVFERRY_LOG") or "info"
    with _command.exit_on_error(_PROGRAM), contextlib.ExitStack() as servers:
        flags = Flags(sys.argv[1:], _VALUED, ["enable_http_metadata_server", "enable_ha"])
        flags.answer_questions(_PROGRAM, _HELP)
        if path := flags.get("config_path"):
            flags.add_defaults(read_config(path))
        flags.warn_of_others(_PROGRAM)
        _settings.note_environment(functools.partial(_command.say, _PROGRAM))
        port = flags.port("rpc_port", 0) or flags.port("port", 50051)
        if flags.is_on("enable_http_metadata_server"):
            at = flags.get("http_metadata_server_host", ""), flags.port("http_metadata_server_port", 8080)
            address = servers.enter_context(_http.serving(*at, Records()))
            _command.say(_PROGRAM, f"metadata server at http://{address}/metadata")
        options = {
            option: flags[name] + (unit if flags[name].isdigit() else "")
            for name, (option, unit) in _OPTIONS.items()
            if name in flags
        }
        if "metrics_port" in flags:
            options["--admin-port"] = str(flags.port("metrics_port", 0))
        if etcd := _etcd(flags):
            options["--etcd"] = etcd
            if "ha_leader_lease_ttl_sec" in flags:
                options["--leader-lease"] = flags["ha_leader_lease_ttl_sec"] + "s"
        words = (f"{option}={value}" for option, value in options.items())
        return _commands.master([_PROGRAM, f"--port={port}", *words])


def _etcd(flags: Flags) -> str | None:
    """The address by which clients find the leader, if this master is to be elected."""
    if not flags.is_on("enable_ha"):
        return None
    members = flags.get("ha_backend_connstring") or flags.get("etcd_endpoints")
    if flags.get("ha_backend_type", "etcd") != "etcd" or not members:
        _command.say(_PROGRAM, "running with no standby: --enable_ha works with --etcd_endpoints only")
        return None
    return f"etcd://{members.rstrip('/')}/{flags.get('cluster_id', '')}"

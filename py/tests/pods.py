"""Runs the chart's pods as plain processes on the tests' hosts, in place of a kubelet and a cluster's DNS."""

import base64
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from chart import container, pod_template
from support import Processes, command, program, run

#: Runs its other arguments with the first as /etc/hosts. `ip netns exec` has made a mount namespace for that.
WITH_HOSTS_FILE = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']


def expand(text, variables):
    """Kubernetes's rule for commands and variables: `$$` is `$`, and `$(NAME)` is a variable if it exists."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda it: variables.get(it[1], it[0]) if it[1] else "$", text)


@dataclass
class Pods:
    """Pod number N of each component runs on host number N."""

    objects: dict
    hosts: list
    folder: Path
    processes: Processes
    #: The address, the path and the scheme of each probe of the pods that have been started.
    probes: list = field(default_factory=list)

    def __post_init__(self):
        self._memory = Path(self.processes.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        lines = [f"{ip} {name}\n" for name, ip in self._service_names()]
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def _service_names(self):
        for (kind, component), service in self.objects.items():
            if kind != "Service":
                continue
            labels = pod_template(self.objects, component)["metadata"]["labels"]
            assert service["spec"]["selector"].items() <= labels.items()
            name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
            ips = {name: self.hosts[0].ip}
            if service["spec"].get("clusterIP") == "None":
                members = self.objects["StatefulSet", component]
                assert members["spec"]["serviceName"] == name
                ips = {f"{members['metadata']['name']}-{n}.{name}": it.ip for n, it in enumerate(self.hosts)}
            for short, ip in ips.items():
                yield from ((short, ip), (f"{short}.{namespace}.svc", ip))

    def prefix(self, number):
        return [*self.hosts[number].prefix, *WITH_HOSTS_FILE, self.folder / "hosts"]

    def volume(self, component, number, name):
        """The volume's folder, which lasts when its pod is started again."""
        return (self._memory if name == "pool" else self.folder) / f"{component}-{number}" / name

    def delete(self, component, number):
        """Deletes the volumes that last only as long as their pod, whose process has ended."""
        for volume in pod_template(self.objects, component)["spec"]["volumes"]:
            if "emptyDir" in volume:
                shutil.rmtree(self.volume(component, number, volume["name"]))

    def _fill(self, folder, volume):
        named = {(kind, it["metadata"]["name"]): it for (kind, _), it in self.objects.items()}
        if secret := volume.get("secret"):
            data = named["Secret", secret["secretName"]]["data"]
            for item in secret.get("items", [{"key": key, "path": key} for key in data]):
                (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
        if config := volume.get("configMap"):
            for name, text in named["ConfigMap", config["name"]]["data"].items():
                (folder / name).write_text(text)

    def invocation(self, component, number, spec):
        """A container's command and variables, with each mount's path replaced by its volume's folder."""
        pod, folders = pod_template(self.objects, component)["spec"], {}
        volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
        for mount in spec["volumeMounts"]:
            folder = self.volume(component, number, mount["name"]) / mount.get("subPath", "")
            folder.mkdir(parents=True, exist_ok=True)
            self._fill(folder, volumes.get(mount["name"], {}))
            folders[mount["mountPath"]] = str(folder)
        mounted = re.compile(f"({'|'.join(map(re.escape, folders))})(?=/|$)")

        def resolve(text):
            return mounted.sub(lambda it: folders[it[1]], expand(text, variables))

        fields = {"metadata.name": f"kvferry-{component}-{number}", "status.podIP": self.hosts[number].ip}
        variables = {}
        for it in spec.get("env", []):
            is_text = "value" in it
            value = resolve(it["value"]) if is_text else fields[it["valueFrom"]["fieldRef"]["fieldPath"]]
            variables[it["name"]] = value
        return [resolve(word) for word in spec["command"]], variables

    def start(self, component, number, wrapper=()):
        for spec in pod_template(self.objects, component)["spec"].get("initContainers", []):
            words, variables = self.invocation(component, number, spec)
            result = run(*words, **variables)
            assert result.returncode == 0, result.stderr
        spec = container(self.objects, component)
        ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
        gets = [probe["httpGet"] for key, probe in spec.items() if key.endswith("Probe")]
        self.probes += [
            (self.hosts[number].at(ports[get["port"]]), get["path"], get.get("scheme")) for get in gets
        ]
        (first, *words), variables = self.invocation(component, number, spec)
        path = program(first) if component == "etcd" else command(first)
        return self.processes.start(*wrapper, *self.prefix(number), path, *words, **variables)

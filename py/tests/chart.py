"""The Helm chart, as the real `helm` renders it."""

import json
import tempfile
from pathlib import Path

import yaml

from support import program, run

CHART = Path(__file__).parents[2] / "tools/deploy/helm"

#: The main choices of values. Together they turn on every part of the templates.
CHOICES = {
    "defaults": {},
    "one-master": {
        "etcd": {"mode": "none"},
        "master": {"storage": {"className": "fast"}},
        "node": {"hostNetwork": False},
        "quotas": {"team-a": "200GiB"},
    },
    "existing": {
        "etcd": {
            "mode": "existing",
            "endpoints": ["etcd-0.example:2379", "etcd-1.example"],
            "tlsSecret": "etcd-tls",
            "userSecret": "etcd-user",
        },
        "token": {"existingSecret": "ours"},
        "master": {"replicas": 3},
    },
    "everything": {
        "image": {"repository": "registry.example.com/kvferry", "tag": "1.10", "pullSecrets": ["registry"]},
        "seccompProfile": "kvferry.json",
        "tls": {"existingSecret": "certificates"},
        "master": {
            "extraArgs": ["--eviction=lru"],
            "extraEnv": {"KVFERRY_LOG_FORMAT": "json"},
            "extraPorts": {"more": 7000},
            "podAnnotations": {"team": "7"},
            "affinity": {"podAntiAffinity": {}},
            "priorityClassName": "system-cluster-critical",
        },
        "node": {
            "rdma": {"resource": "rdma/hca"},
            "poolHostPath": "/dev/shm",
            "disk": {"hostPath": "/mnt/nvme", "size": "2TiB"},
            "extraVolumes": [{"name": "sockets", "hostPath": {"path": "/run/kvferry"}}],
            "extraVolumeMounts": [{"name": "sockets", "mountPath": "/run/kvferry"}],
        },
        "monitoring": {"podMonitor": True, "prometheusRule": True, "labels": {"release": "prometheus"}},
        "vllm": {"enabled": True, "image": "vllm-kvferry", "model": "org/model", "envSecret": "hub"},
    },
}


def helm(*words, values=None, prefix=(), **settings):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(values, file)
        file.flush()
        with_values = ["--values", file.name] if values else []
        return run(*prefix, program("helm"), *words, *with_values, **settings)


def template(values, namespace="cache", release="kvferry"):
    return helm("template", release, CHART, "--namespace", namespace, values=values)


def render(values, **names):
    """The chart's objects, by their kind and their component."""
    result = template(values, **names)
    assert result.returncode == 0, result.stderr
    return {
        (it["kind"], it["metadata"]["labels"]["app.kubernetes.io/component"]): it
        for it in yaml.safe_load_all(result.stdout)
        if it
    }


def pod_template(objects, component):
    kinds = ("DaemonSet", "Deployment", "StatefulSet")
    [workload] = [objects[kind, component] for kind in kinds if (kind, component) in objects]
    return workload["spec"]["template"]


def container(objects, component):
    [only] = pod_template(objects, component)["spec"]["containers"]
    return only

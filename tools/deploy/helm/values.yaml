# docs/deployment.md explains the choices. Sizes are text with a unit, such as 64GiB, in powers of 1024.

image:
  # The image that you built from tools/deploy/Dockerfile.
  repository: kvferry
  # If it is empty, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, for all of the chart's pods.
  pullSecrets: []

token:
  # A Secret that has the cluster token under the key `token`. If it is empty, the chart generates a token once.
  # Set it under `helm template` and Argo CD, which cannot look up the token that they generated before.
  existingSecret: ""

tls:
  # A Secret with ca.crt, tls.crt and tls.key, as cert-manager makes one. It turns mutual TLS on for all but etcd.
  existingSecret: ""

# A seccomp profile for masters and nodes, as a path below /var/lib/kubelet/seccomp on every host.
# The runtime's own profile denies io_uring, so kvferry runs on epoll unless this names a copy of tools/deploy/seccomp.json.
seccompProfile: ""

# Tenants' quotas by name, such as {team-a: 200GiB}. A change restarts the masters.
quotas: {}

etcd:
  # bundled: the chart runs three members. existing: the masters use `endpoints`. none: there is one master.
  mode: bundled
  # For an existing etcd: its members, each as host or host:port.
  endpoints: []
  # For an existing etcd: this store's name in it. If it is empty, NAMESPACE.RELEASE.
  cluster: ""
  # For an existing etcd with TLS: a Secret with ca.crt, and with tls.crt and tls.key if etcd asks for a certificate.
  tlsSecret: ""
  # For an existing etcd with users: a Secret with the keys `username` and `password`.
  userSecret: ""
  # The rest is for the bundled etcd.
  image: gcr.io/etcd-development/etcd:v3.5.21
  storage:
    size: 1Gi
    # If it is empty, the cluster's default class.
    className: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

master:
  # If it is null, two with etcd and one without.
  replicas: null
  # Without etcd: the volume for the state file.
  storage:
    size: 1Gi
    className: ""
  # 4Gi holds about 14 million keys.
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}
  # More words for the command line, such as [--eviction=lru]. They and extraEnv's values are passed on as they are.
  extraArgs: []
  # More variables, such as {KVFERRY_LOG_FORMAT: json}.
  extraEnv: {}
  # More TCP ports of the pods and their Service by name, for what extraArgs makes a master listen on.
  extraPorts: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

node:
  # The memory that each node lends. The pod's memory request and limit are computed from it.
  lend: 64GiB
  # The average size of a value. Smaller values need more memory for the indexes.
  valueSize: 32KiB
  # Memory for the process itself: its threads, connections and buffers.
  extraMemory: 512MiB
  # The CPU request. There is no limit, since a throttled node delays every client.
  cpu: "2"
  # How long a node that is stopping may move its values to other nodes.
  drainSeconds: 60
  # The host's network avoids the cost of an overlay, and RoCE takes its GIDs from the host's addresses.
  hostNetwork: true
  port: 9005
  adminPort: 9004
  # A directory on tmpfs or hugetlbfs on every lending host, such as /dev/shm. With it, a new pod takes over the values of
  # the last, and the memory stays in use until you delete the files. If it is empty, only a restarted container does.
  poolHostPath: ""
  disk:
    # A directory that exists on every lending host. The node uses a subdirectory of it. If it is empty, there is no disk.
    hostPath: ""
    # The most that each node keeps there, such as 2TiB. It is needed with hostPath.
    size: ""
  rdma:
    # The resource of your RDMA device plug-in, such as rdma/hca. If it is empty, the nodes get no device.
    resource: ""
  extraArgs: []
  extraEnv: {}
  extraVolumes: []
  extraVolumeMounts: []
  # A node runs on each host that has all of these labels. Helm merges maps, so set this label to null to drop it.
  nodeSelector:
    kvferry/lend: "true"
  # GPU hosts often have this taint, and only pods that ask for a GPU tolerate it by themselves.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

# These objects need the Prometheus Operator.
monitoring:
  podMonitor: false
  # The rules of alerts.yaml. They need podMonitor.
  prometheusRule: false
  # The labels by which your Prometheus selects the two, such as {release: kube-prometheus-stack}.
  labels: {}

# An example of a client: vLLM servers that share their prefixes through the store.
vllm:
  enabled: false
  # An image with vLLM and kvferry's Python package.
  image: ""
  model: ""
  replicas: 1
  # The GPUs of each server, which is also its tensor parallelism.
  gpus: 1
  # More settings of the connector, such as {tenant: team-a}.
  connector: {}
  # A Secret whose keys become variables, such as HF_TOKEN.
  envSecret: ""
  extraArgs: []
  extraEnv: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

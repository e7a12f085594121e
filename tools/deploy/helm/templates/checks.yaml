{{- /* Refuses values that contradict each other. values.schema.json checks each one by itself. */ -}}
{{- with .Values -}}
{{- if and (eq .etcd.mode "none") (gt (int .master.replicas) 1) -}}
  {{- fail "master.replicas is above 1, but masters need etcd to elect a leader. Set etcd.mode to bundled or existing." -}}
{{- end -}}
{{- if and (eq .etcd.mode "existing") (not .etcd.endpoints) -}}
  {{- fail "etcd.mode is existing, so list its members in etcd.endpoints." -}}
{{- end -}}
{{- if and (ne .etcd.mode "existing") (or .etcd.endpoints .etcd.cluster .etcd.tlsSecret .etcd.userSecret) -}}
  {{- fail "etcd.endpoints, etcd.cluster, etcd.tlsSecret and etcd.userSecret are for an existing etcd. Set etcd.mode to existing." -}}
{{- end -}}
{{- if ne (empty .node.disk.hostPath) (empty .node.disk.size) -}}
  {{- fail "Set both node.disk.hostPath and node.disk.size, or neither. The node's memory limit depends on the size." -}}
{{- end -}}
{{- if eq (int .node.port) (int .node.adminPort) -}}
  {{- fail "node.port and node.adminPort must differ." -}}
{{- end -}}
{{- if and .monitoring.prometheusRule (not .monitoring.podMonitor) -}}
  {{- fail "monitoring.prometheusRule needs monitoring.podMonitor, since the rules select the metrics that it scrapes." -}}
{{- end -}}
{{- if and .vllm.enabled (not (and .vllm.image .vllm.model)) -}}
  {{- fail "vllm.enabled needs vllm.model, and a vllm.image that has vLLM and kvferry's Python package." -}}
{{- end -}}
{{- end -}}

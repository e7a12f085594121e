{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
{{- $metadata := include "kvferry.metadata" (list . "monitoring") | fromYaml }}
{{- $_ := mergeOverwrite $metadata.labels $monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvferry
      app.kubernetes.io/instance: {{ quote .Release.Name }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [master, node]}
  podMetricsEndpoints:
    - port: admin
      {{- with .Values.tls.existingSecret }}
      scheme: https
      tlsConfig:
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
        cert: {secret: {name: {{ quote . }}, key: tls.crt}}
        keySecret: {name: {{ quote . }}, key: tls.key}
        # Pods are scraped by their addresses, which the certificate cannot list. It must have this name.
        serverName: kvferry
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "kvferry.job" . | quote }}}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
{{- /* The file's rules cover every job. A release's own cover only its masters and nodes. */}}
{{- $rules := .Files.Get "alerts.yaml" | replace `job!=""` (printf "job=%q" (include "kvferry.job" .)) }}
spec:
  {{- fromYaml $rules | toYaml | nindent 2 }}
{{- end }}
{{- end }}

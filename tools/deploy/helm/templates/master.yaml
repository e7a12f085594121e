{{- $master := .Values.master }}
{{- $component := list . "master" }}
{{- $isAlone := eq .Values.etcd.mode "none" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kvferry.metadata" $component | nindent 2 }}
spec:
  selector:
    {{- include "kvferry.selector" $component | nindent 4 }}
  ports:
    {{- /* With etcd, clients find the leader there. This Service would lead them to standbys too. */}}
    {{- if $isAlone }}
    - {name: master, port: 50051}
    {{- end }}
    - {name: admin, port: 9003}
    {{- range $name, $port := $master.extraPorts }}
    - {name: {{ quote $name }}, port: {{ int $port }}}
    {{- end }}
---
apiVersion: apps/v1
{{- /* A StatefulSet starts a new pod only when the old one has ended, so two masters never share the state file. */}}
kind: {{ ternary "StatefulSet" "Deployment" $isAlone }}
metadata:
  {{- include "kvferry.metadata" $component | nindent 2 }}
spec:
  replicas: {{ $master.replicas | default (ternary 1 2 $isAlone) | int }}
  {{- if $isAlone }}
  serviceName: {{ include "kvferry.name" . }}-master
  volumeClaimTemplates:
    {{- include "kvferry.volumeClaim" $master.storage | nindent 4 }}
  {{- else }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 5
  {{- end }}
  selector:
    matchLabels:
      {{- include "kvferry.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvferry.selector" $component | nindent 8 }}
      {{- /* A master reads the quota file only when it starts, so the checksum restarts it after a change. */}}
      {{- $annotations := dict "checksum/quotas" (toJson .Values.quotas | sha256sum) }}
      {{- if not (or .Values.monitoring.podMonitor .Values.tls.existingSecret) }}
      {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9003") }}
      {{- end }}
      annotations: {{ mergeOverwrite $annotations $master.podAnnotations | toJson }}
    spec:
      {{- include "kvferry.podSpec" $component | nindent 6 }}
      {{- include "kvferry.spread" $component | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {{ include "kvferry.seccompProfile" . }}
      containers:
        - name: master
          {{- include "kvferry.image" . | nindent 10 }}
          command:
            - kvferry-master
            - --port=50051
            - --admin-port=9003
            - --no-pin
            {{- if $isAlone }}
            - --state-dir=/var/lib/kvferry
            {{- else }}
            - {{ include "kvferry.literal" (print "--etcd=" (include "kvferry.etcd" .)) }}
            - --announce=$(POD_IP)
            {{- end }}
            {{- if .Values.quotas }}
            - --quota-file=/etc/kvferry-quotas/quotas.yaml
            {{- end }}
            {{- include "kvferry.extraArgs" $master | indent 12 }}
          env:
            {{- include "kvferry.env" $component | nindent 12 }}
          ports:
            - {name: master, containerPort: 50051}
            - {name: admin, containerPort: 9003}
            {{- range $name, $port := $master.extraPorts }}
            - {name: {{ quote $name }}, containerPort: {{ int $port }}}
            {{- end }}
          readinessProbe:
            {{- include "kvferry.health" . | nindent 12 }}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            {{- include "kvferry.health" . | nindent 12 }}
            timeoutSeconds: 3
          resources: {{ toJson $master.resources }}
          securityContext:
            {{- include "kvferry.containerSecurity" list | nindent 12 }}
          volumeMounts:
            {{- include "kvferry.secretMounts" . | nindent 12 }}
            {{- if $isAlone }}
            - {name: data, mountPath: /var/lib/kvferry}
            {{- end }}
            {{- if .Values.quotas }}
            - {name: quotas, mountPath: /etc/kvferry-quotas, readOnly: true}
            {{- end }}
      volumes:
        {{- include "kvferry.secretVolumes" . | nindent 8 }}
        {{- if .Values.quotas }}
        - name: quotas
          configMap:
            name: {{ include "kvferry.name" . }}-quotas
        {{- end }}

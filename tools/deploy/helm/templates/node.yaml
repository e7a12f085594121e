{{- $node := .Values.node }}
{{- $component := list . "node" }}
{{- /* RDMA needs IPC_LOCK, since a pod cannot set its memlock limit, and only root keeps a capability. */}}
{{- $hasRdma := not (empty $node.rdma.resource) }}
{{- $user := ternary 0 65532 $hasRdma }}
{{- /* Each release has its own subdirectory, since the files are for one store and their owner is changed. */}}
{{- $subPath := print .Release.Namespace "." .Release.Name }}
{{- $diskMount := dict "name" "disk" "mountPath" "/var/lib/kvferry-disk" "subPath" $subPath }}
{{- $poolMount := dict "name" "pool" "mountPath" "/var/lib/kvferry-pool" }}
{{- $hostMounts := ternary list (list $diskMount) (empty $node.disk.hostPath) }}
{{- if $node.poolHostPath }}
{{- $hostMounts = append $hostMounts (set $poolMount "subPath" $subPath) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kvferry.metadata" $component | nindent 2 }}
spec:
  # One node is replaced at a time, so that the others can take its values.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  # A node that fails just after its start stops the update before the next one is drained.
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "kvferry.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvferry.selector" $component | nindent 8 }}
      {{- $annotations := dict }}
      {{- if not (or .Values.monitoring.podMonitor .Values.tls.existingSecret) }}
      {{- $annotations = dict "prometheus.io/scrape" "true" "prometheus.io/port" (int $node.adminPort | toString) }}
      {{- end }}
      annotations: {{ mergeOverwrite $annotations $node.podAnnotations | toJson }}
    spec:
      {{- include "kvferry.podSpec" $component | nindent 6 }}
      {{- if $node.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      # After its drain, a node may spend 5 s writing to its disk.
      terminationGracePeriodSeconds: {{ add $node.drainSeconds 15 }}
      securityContext:
        runAsNonRoot: {{ not $hasRdma }}
        runAsUser: {{ $user }}
        runAsGroup: {{ $user }}
        seccompProfile: {{ include "kvferry.seccompProfile" . }}
      {{- if $hostMounts }}
      # The kubelet creates the subdirectory for root, and does not apply fsGroup to a hostPath.
      initContainers:
        - name: own-files
          {{- include "kvferry.image" . | nindent 10 }}
          command: [chown, --recursive, "{{ $user }}:{{ $user }}"{{ range $hostMounts }}, {{ .mountPath }}{{ end }}]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 64Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            {{- include "kvferry.containerSecurity" (list "CHOWN" "DAC_READ_SEARCH") | nindent 12 }}
          volumeMounts: {{ toJson $hostMounts }}
      {{- end }}
      containers:
        - name: node
          {{- include "kvferry.image" . | nindent 10 }}
          command:
            - kvferry
            - node
            - {{ include "kvferry.literal" (print "--master=" (include "kvferry.masterAddress" .)) }}
            - {{ print "--lend=" $node.lend | quote }}
            - --host=$(POD_IP)
            - --port={{ int $node.port }}
            # It listens on every interface, so that peers have another route if one link fails.
            - --bind=:{{ int $node.port }}
            - --admin-port={{ int $node.adminPort }}
            - --connect-timeout=60s
            - --drain-timeout={{ int $node.drainSeconds }}s
            - --no-pin
            - --pool-file={{ $poolMount.mountPath }}/pool
            {{- if $node.disk.hostPath }}
            - --disk={{ $diskMount.mountPath }}
            - {{ print "--disk-size=" $node.disk.size | quote }}
            {{- end }}
            {{- include "kvferry.extraArgs" $node | indent 12 }}
          env:
            {{- include "kvferry.env" $component | nindent 12 }}
          ports:
            - {name: node, containerPort: {{ int $node.port }}}
            - {name: admin, containerPort: {{ int $node.adminPort }}}
          # The admin port opens once the node has read its disk's index and joined.
          startupProbe:
            {{- include "kvferry.health" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            {{- include "kvferry.health" . | nindent 12 }}
            timeoutSeconds: 3
          livenessProbe:
            {{- include "kvferry.health" . | nindent 12 }}
            timeoutSeconds: 3
            failureThreshold: 6
          resources:
            requests:
              cpu: {{ quote $node.cpu }}
              memory: {{ include "kvferry.nodeMemory" $node }}
            limits:
              memory: {{ include "kvferry.nodeMemory" $node }}
              {{- if $hasRdma }}
              {{ quote $node.rdma.resource }}: 1
              {{- end }}
          securityContext:
            {{- include "kvferry.containerSecurity" (ternary (list "IPC_LOCK") list $hasRdma) | nindent 12 }}
          volumeMounts:
            {{- include "kvferry.secretMounts" . | nindent 12 }}
            - {{ toJson $poolMount }}
            {{- if $node.disk.hostPath }}
            - {{ toJson $diskMount }}
            {{- end }}
            {{- range $node.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "kvferry.secretVolumes" . | nindent 8 }}
        - name: pool
          {{- with $node.poolHostPath }}
          hostPath: {path: {{ quote . }}, type: Directory}
          {{- else }}
          emptyDir: {medium: Memory}
          {{- end }}
        {{- with $node.disk.hostPath }}
        - name: disk
          # It must exist, so that a host without the disk does not fill its root file system.
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
        {{- range $node.extraVolumes }}
        - {{ toJson . }}
        {{- end }}

{{- if .Values.vllm.enabled }}
{{- $vllm := .Values.vllm }}
{{- $component := list . "vllm" }}
{{- $settings := mergeOverwrite (dict "master" (include "kvferry.masterAddress" .)) $vllm.connector }}
{{- $transfer := dict "kv_connector" "KVFerryConnector" "kv_connector_module_path" "kvferry.vllm" "kv_role" "kv_both" "kv_connector_extra_config" $settings }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kvferry.metadata" $component | nindent 2 }}
spec:
  selector:
    {{- include "kvferry.selector" $component | nindent 4 }}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvferry.metadata" $component | nindent 2 }}
spec:
  replicas: {{ int $vllm.replicas }}
  # An old server stops first, since there may be no spare GPU for a new one.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  selector:
    matchLabels:
      {{- include "kvferry.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvferry.selector" $component | nindent 8 }}
      annotations: {{ toJson $vllm.podAnnotations }}
    spec:
      {{- include "kvferry.podSpec" $component | nindent 6 }}
      containers:
        - name: vllm
          image: {{ quote $vllm.image }}
          command:
            - vllm
            - serve
            - {{ include "kvferry.literal" $vllm.model }}
            - --port=8000
            - --tensor-parallel-size={{ int $vllm.gpus }}
            - --kv-transfer-config
            - {{ include "kvferry.literal" (toJson $transfer) }}
            {{- include "kvferry.extraArgs" $vllm | indent 12 }}
          env:
            {{- include "kvferry.env" $component | nindent 12 }}
          {{- with $vllm.envSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 3
          resources:
            limits: {nvidia.com/gpu: {{ int $vllm.gpus }}}
          volumeMounts:
            {{- include "kvferry.secretMounts" . | nindent 12 }}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        {{- include "kvferry.secretVolumes" . | nindent 8 }}
        # vLLM's workers need more shared memory than the 64 MiB that a container gets.
        - name: shared-memory
          emptyDir: {medium: Memory}
{{- end }}

{{/* A user's text as a word of a command or a variable's value. The kubelet would expand $(NAME), and turns $$ into $. */}}
{{- define "kvferry.literal" -}}
{{- replace "$" "$$" . | quote -}}
{{- end -}}

{{/* A component's extraArgs, as further items of its command. It takes the component's values. */}}
{{- define "kvferry.extraArgs" -}}
{{- range .extraArgs }}
- {{ include "kvferry.literal" . }}
{{- end }}
{{- end -}}

{{/* The variables of every container that runs kvferry. It takes a list of the root context and the component. */}}
{{- define "kvferry.env" -}}
{{- $values := (first .).Values -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- {name: KVFERRY_TOKEN_FILE, value: /etc/kvferry/token}
{{- if $values.tls.existingSecret }}
- {name: KVFERRY_TLS_DIR, value: /etc/kvferry-tls}
{{- end }}
{{- if $values.etcd.tlsSecret }}
- {name: KVFERRY_ETCD_TLS_DIR, value: /etc/kvferry-etcd-tls}
{{- end }}
{{- with $values.etcd.userSecret }}
- name: KVFERRY_ETCD_USER
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: username}
- name: KVFERRY_ETCD_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: password}
{{- end }}
{{- range $name, $value := (get $values (last .)).extraEnv }}
- name: {{ quote $name }}
  value: {{ include "kvferry.literal" $value }}
{{- end }}
{{- end -}}

{{- define "kvferry.secretVolumes" -}}
- name: token
  secret:
    secretName: {{ include "kvferry.tokenSecret" . | quote }}
    # With the key named, a Secret that lacks it is reported on the pod.
    items: [{key: token, path: token}]
{{- with .Values.tls.existingSecret }}
- name: tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- with .Values.etcd.tlsSecret }}
- name: etcd-tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end -}}

{{/* Whole folders are mounted, since the kubelet does not update a file that is mounted by itself. */}}
{{- define "kvferry.secretMounts" -}}
- {name: token, mountPath: /etc/kvferry, readOnly: true}
{{- if .Values.tls.existingSecret }}
- {name: tls, mountPath: /etc/kvferry-tls, readOnly: true}
{{- end }}
{{- if .Values.etcd.tlsSecret }}
- {name: etcd-tls, mountPath: /etc/kvferry-etcd-tls, readOnly: true}
{{- end }}
{{- end -}}

{{- define "kvferry.health" -}}
httpGet: {path: /health, port: admin, scheme: {{ ternary "HTTP" "HTTPS" (empty .Values.tls.existingSecret) }}}
{{- end -}}

{{- define "kvferry.image" -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "kvferry.seccompProfile" -}}
{{- with .Values.seccompProfile -}}
{type: Localhost, localhostProfile: {{ quote . }}}
{{- else -}}
{type: RuntimeDefault}
{{- end -}}
{{- end -}}

{{/* A container's security context. It takes the list of the capabilities to keep. */}}
{{- define "kvferry.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
  {{- with . }}
  add: {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* The fields that all pods have. It takes a list of the root context and the component. */}}
{{- define "kvferry.podSpec" -}}
{{- $root := first . -}}
automountServiceAccountToken: false
# The variables for Services would start with KVFERRY_, like its settings.
enableServiceLinks: false
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (get $root.Values (last .)) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Prefers a different host for each of a component's pods. It takes the same list. */}}
{{- define "kvferry.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "kvferry.selector" . | nindent 8 }}
{{- end -}}

{{/* The claim of a StatefulSet's volume `data`. It takes the component's `storage`. */}}
{{- define "kvferry.volumeClaim" -}}
- metadata:
    name: data
  spec:
    accessModes: [ReadWriteOnce]
    {{- with .className }}
    storageClassName: {{ quote . }}
    {{- end }}
    resources:
      requests:
        storage: {{ quote .size }}
{{- end -}}

# A leader and a standby. Clients find the leader through etcd, so no Service stands before them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvferry-master
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry-master}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvferry-master}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9003"}
    spec:
      automountServiceAccountToken: false
      # The variables for Services would start with KVFERRY_, like its settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kvferry-master}
      containers:
        - name: master
          image: kvferry:0.1.0
          command:
            - kvferry-master
            - --etcd=kvferry-etcd-0.kvferry-etcd,kvferry-etcd-1.kvferry-etcd,kvferry-etcd-2.kvferry-etcd
            - --announce=$(POD_IP)
            - --port=50051
            - --admin-port=9003
            - --no-pin
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: KVFERRY_TOKEN_FILE, value: /etc/kvferry/token}
          ports:
            - {name: master, containerPort: 50051}
            - {name: admin, containerPort: 9003}
          readinessProbe:
            httpGet: {path: /health, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: admin}
            timeoutSeconds: 3
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/kvferry, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: kvferry-token}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvferry-master
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry-master}

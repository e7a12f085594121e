# It holds only the election of the master. If the cluster has an etcd for programs, use that instead.
apiVersion: v1
kind: Service
metadata:
  name: kvferry-etcd
spec:
  clusterIP: None
  # The members must find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: kvferry-etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvferry-etcd
spec:
  serviceName: kvferry-etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry-etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvferry-etcd}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kvferry-etcd}
      containers:
        - name: etcd
          image: gcr.io/etcd-development/etcd:v3.5.21
          command:
            - etcd
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --advertise-client-urls=http://$(POD_NAME).kvferry-etcd:2379
            - --initial-advertise-peer-urls=http://$(POD_NAME).kvferry-etcd:2380
            - "--initial-cluster=\
              kvferry-etcd-0=http://kvferry-etcd-0.kvferry-etcd:2380,\
              kvferry-etcd-1=http://kvferry-etcd-1.kvferry-etcd:2380,\
              kvferry-etcd-2=http://kvferry-etcd-2.kvferry-etcd:2380"
            - --auto-compaction-retention=1h
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
          readinessProbe:
            httpGet: {path: /health, port: client}
            timeoutSeconds: 3
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvferry-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry-etcd}

# RDMA devices for the nodes, from a device plug-in.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kvferry-node
      spec:
        template:
          spec:
            containers:
              - name: node
                resources:
                  # The name is the one that the plug-in was configured with.
                  limits: {rdma/hca: 1}
                # A pod cannot set its memlock limit. IPC_LOCK lifts it, and only root keeps a capability.
                securityContext:
                  runAsNonRoot: false
                  runAsUser: 0
                  capabilities: {drop: [ALL], add: [IPC_LOCK]}

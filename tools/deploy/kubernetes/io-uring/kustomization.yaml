# The runtimes' own seccomp profiles deny io_uring, and kvferry then runs on epoll.
# Each host needs tools/deploy/seccomp.json as /var/lib/kubelet/seccomp/kvferry.json.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {name: kvferry-(master|node), kind: (Deployment|DaemonSet)}
    patch: |-
      - op: replace
        path: /spec/template/spec/securityContext/seccompProfile
        value: {type: Localhost, localhostProfile: kvferry.json}

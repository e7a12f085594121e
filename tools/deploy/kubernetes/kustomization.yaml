# Delete a component that the cluster is not set up for. docs/deployment.md says what each needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
components: [io-uring, rdma]
images:
  - name: kvferry
    newName: registry.example.com/kvferry
    newTag: 0.1.0

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvferry
resources: [etcd.yaml, master.yaml, node.yaml]

# One worker on SQLite, and one NATS server.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rollq
resources:
  - ../../base
  - ../../nats
  - volume.yaml
patches:
  - path: worker.yaml

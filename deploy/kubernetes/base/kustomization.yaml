# The worker. An overlay adds NATS, and says where the database is.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../config
  - namespace.yaml
  - worker.yaml

# The production overlay with a PostgreSQL of its own: one server, without failover or backups.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rollq
resources:
  - ../production
  - postgres.yaml
patches:
  - path: worker.yaml

# Three or more workers, three NATS servers, and the PostgreSQL that the Secret rollq-database names.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rollq
resources:
  - ../../base
  - ../../nats
  - availability.yaml
configMapGenerator:
  - name: rollq-nats
    behavior: merge
    files: [cluster.conf, start-nats]
patches:
  - path: worker.yaml
  - path: nats.yaml

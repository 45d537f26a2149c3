# One NATS server with JetStream. Its ConfigMap comes with the base.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - nats.yaml

# Gateways for one experiment, beside any overlay. Name your experiment and engines in gateway.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rollq
resources:
  - gateway.yaml

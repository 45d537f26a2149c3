# The production overlay with large writes in S3. The secret rollq-payloads holds ROLLQ_PAYLOADS and the AWS_*
# variables; only workers get it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rollq
resources:
  - ../production
patches:
  - path: worker.yaml

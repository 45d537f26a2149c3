# Explorers and a trainer, for any overlay. Put your own image and programs in their place.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rollq
resources:
  - explorer.yaml
  - trainer.yaml
configMapGenerator:
  - name: rollq-examples
    files: [explorer.py, trainer.py]

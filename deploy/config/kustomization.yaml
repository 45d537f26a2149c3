# The files that Compose mounts, as ConfigMaps. Changing one restarts the pods that use it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: rollq-worker
    files: [rollq.toml]
  - name: rollq-nats
    files: [nats.conf, roles.conf]

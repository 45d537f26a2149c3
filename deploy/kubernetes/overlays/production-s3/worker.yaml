apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollq-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          envFrom:
            - secretRef: {name: rollq-payloads}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollq-worker
spec:
  # An SQLite file takes one worker at a time. Clients wait out the gap.
  replicas: 1
  strategy: {type: Recreate, rollingUpdate: null}
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: ROLLQ_DB, value: "sqlite:////data/rollq.db"}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: rollq-data}}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollq-worker
spec:
  # No replicas here: each apply would undo the autoscaler's choice.
  minReadySeconds: 5
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: rollq-worker}
      containers:
        - name: worker
          env:
            - {name: ROLLQ_STREAM_REPLICAS, value: "3"}
            - name: ROLLQ_DB
              valueFrom: {secretKeyRef: {name: rollq-database, key: url}}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollq-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: ROLLQ_DB, value: "postgresql://rollq@rollq-postgres:5432/rollq", valueFrom: null}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: POSTGRES_PASSWORD}}

apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rollq-nats
spec:
  replicas: 3
  template:
    spec:
      # Required, not preferred: a node that held two of the three would take the quorum down with it.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: rollq-nats}
      containers:
        - name: nats
          command: [sh, /etc/nats/start-nats, /etc/nats/cluster.conf, /data, /run/nats]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NATS_ROUTE_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_ROUTE_PASSWORD}}
            # Built here, because NATS expands no variable inside a URL.
            - name: NATS_ROUTES
              value: >-
                ["nats://route:$(NATS_ROUTE_PASSWORD)@rollq-nats-0.rollq-nats-peers:6222",
                "nats://route:$(NATS_ROUTE_PASSWORD)@rollq-nats-1.rollq-nats-peers:6222",
                "nats://route:$(NATS_ROUTE_PASSWORD)@rollq-nats-2.rollq-nats-peers:6222"]
          ports:
            - {name: cluster, containerPort: 6222}
          volumeMounts:
            - {name: scratch, mountPath: /run/nats}
      volumes:
        - {name: scratch, emptyDir: {}}

apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rollq-nats
spec:
  serviceName: rollq-nats-peers
  # No member of a cluster is healthy until most of them have started.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: rollq-nats}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rollq-nats}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nats
          image: nats:2.15.1-alpine
          command: [nats-server, --config, /etc/nats/nats.conf]
          env:
            - {name: GOMEMLIMIT, value: 1600MiB}
            - name: NATS_WORKER_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_WORKER_PASSWORD}}
            - name: NATS_PRODUCER_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_PRODUCER_PASSWORD}}
            - name: NATS_CONSUMER_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_CONSUMER_PASSWORD}}
            - name: NATS_EXPLORER_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_EXPLORER_PASSWORD}}
            - name: NATS_VIEWER_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_VIEWER_PASSWORD}}
            - name: NATS_ADMIN_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_ADMIN_PASSWORD}}
          ports:
            - {name: client, containerPort: 4222}
            - {name: monitor, containerPort: 8222}
          # The whole check, once: a rollout moves on only when this server's streams have caught up.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            timeoutSeconds: 5
            failureThreshold: 6
          # Writes and reads need no JetStream, so a lost quorum must not take the server out of the Service.
          readinessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: rollq-nats}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: rollq-nats
spec:
  selector: {app.kubernetes.io/name: rollq-nats}
  ports:
    - {name: client, port: 4222, targetPort: client}
---
# Gives each server a name of its own, before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: rollq-nats-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: rollq-nats}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rollq-nats
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: rollq-nats}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: rollq-worker}
        # Labelled pods, in any namespace.
        - namespaceSelector: {}
          podSelector:
            matchLabels: {rollq/client: "true"}
      ports: [{port: client}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: rollq-nats}

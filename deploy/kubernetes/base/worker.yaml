# Bind a cloud role for the payload store to this account. Every other pod runs as the default one.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rollq-worker
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollq-worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rollq-worker}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rollq-worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      # A Service named rollq would set ROLLQ_PORT, and one named rollq-http ROLLQ_HTTP_PORT.
      enableServiceLinks: false
      serviceAccountName: rollq-worker
      automountServiceAccountToken: false
      # drain_timeout, and time to say goodbye to a NATS or a database that does not answer.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: rollq:0.3.0
          command: [rollq, worker, --config, /etc/rollq/rollq.toml]
          env:
            - {name: ROLLQ_URL, value: "nats://rollq-nats:4222"}
            - {name: ROLLQ_USER, value: worker}
            - name: ROLLQ_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_WORKER_PASSWORD}}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/rollq, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: rollq-worker}}
        - {name: tmp, emptyDir: {}}
---
# Only for finding each worker's metrics. Clients reach workers through NATS.
apiVersion: v1
kind: Service
metadata:
  name: rollq-worker
  labels: {app.kubernetes.io/name: rollq-worker}
spec:
  clusterIP: None
  # A worker that is not ready has the most to tell.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: rollq-worker}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rollq-worker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: rollq-worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {rollq/monitoring: "true"}
      ports: [{port: http}]

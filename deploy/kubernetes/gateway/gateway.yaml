apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollq-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: rollq-gateway}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rollq-gateway, rollq/client: "true"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: rollq:0.3.0
          command: [rollq, gateway, my-experiment, --host, 0.0.0.0, --port, "8430", --http-port, "8080"]
          env:
            # Each engine by its own address, with spaces between them, so that an episode stays with one.
            - {name: ROLLQ_ENGINES, value: "http://engine-0.engine:8000 http://engine-1.engine:8000"}
            - {name: ROLLQ_URL, value: "nats://rollq-nats:4222"}
            - {name: ROLLQ_USER, value: explorer}
            - name: ROLLQ_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_EXPLORER_PASSWORD}}
            - name: ROLLQ_GATEWAY_TOKEN
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: GATEWAY_PASSWORD}}
          ports:
            - {name: agents, containerPort: 8430}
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
            # A gateway holds calls while the engines load weights, which is better than a refused connection.
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: rollq-gateway
  labels: {app.kubernetes.io/name: rollq-gateway}
spec:
  selector: {app.kubernetes.io/name: rollq-gateway}
  ports:
    - {name: agents, port: 8430, targetPort: agents}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rollq-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: rollq-gateway}
  policyTypes: [Ingress]
  ingress:
    # An agent's pod gets a label of its own, which does not let it into NATS.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {rollq/agent: "true"}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {rollq/client: "true"}
      ports: [{port: agents}]
    - from:
        - namespaceSelector:
            matchLabels: {rollq/monitoring: "true"}
      ports: [{port: http}]

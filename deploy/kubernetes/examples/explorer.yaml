apiVersion: batch/v1
kind: Job
metadata:
  name: explorer
spec:
  # A restarted explorer keeps its index, and so its write ids.
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        app.kubernetes.io/name: explorer
        # Lets the pod through NATS's network policy.
        rollq/client: "true"
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: explorer
          image: rollq-torch:0.3.0
          command: [python, /examples/explorer.py]
          env:
            - {name: ROLLQ_URL, value: "nats://rollq-nats:4222"}
            - {name: ROLLQ_USER, value: producer}
            - name: ROLLQ_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_PRODUCER_PASSWORD}}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: programs, mountPath: /examples, readOnly: true}
      volumes:
        - {name: programs, configMap: {name: rollq-examples}}

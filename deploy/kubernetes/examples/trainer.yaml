apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  backoffLimit: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trainer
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
        - name: trainer
          image: rollq-torch:0.3.0
          command: [python, /examples/trainer.py]
          env:
            - {name: ROLLQ_URL, value: "nats://rollq-nats:4222"}
            - {name: ROLLQ_USER, value: consumer}
            - name: ROLLQ_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: NATS_CONSUMER_PASSWORD}}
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

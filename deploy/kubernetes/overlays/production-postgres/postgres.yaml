apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rollq-postgres
spec:
  serviceName: rollq-postgres
  selector:
    matchLabels: {app.kubernetes.io/name: rollq-postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rollq-postgres}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        # The postgres user of the Alpine image.
        runAsUser: 70
        runAsGroup: 70
        fsGroup: 70
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17.7-alpine
          args: [postgres, -c, shared_buffers=1GB, -c, max_wal_size=4GB]
          env:
            # Below the mount, since the server must own its folder and find it empty.
            - {name: PGDATA, value: /var/lib/postgresql/data/rollq}
            - {name: POSTGRES_USER, value: rollq}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: rollq-passwords, key: POSTGRES_PASSWORD}}
          ports:
            - {name: postgres, containerPort: 5432}
          # No liveness probe: it could only cut a recovery short.
          readinessProbe:
            exec: {command: [pg_isready, --host, 127.0.0.1, --username, rollq]}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: run, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 100Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: rollq-postgres
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: rollq-postgres}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rollq-postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: rollq-postgres}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: rollq-worker}
      ports: [{port: postgres}]

apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: rollq-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: rollq-worker}
  minReplicas: 3
  # Each worker opens up to eight connections, and PostgreSQL allows a hundred by default.
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    # Load comes in bursts, one for each training step.
    scaleDown: {stabilizationWindowSeconds: 900}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rollq-worker
spec:
  maxUnavailable: 1
  # While the database is down no worker is ready, and that should not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: rollq-worker}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rollq-nats
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: rollq-nats}

# SQLite needs a block device or a local disk. A network filesystem will corrupt it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rollq-data
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 50Gi}}

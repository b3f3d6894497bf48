# Pods on any node mount these. Add storageClassName if the default class has no ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 100Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: files
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 20Gi}}
---
# Encoders and decoders load compiled code from here, so the gateway, which parses untrusted files, must not mount it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kernels
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 5Gi}}

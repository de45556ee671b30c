apiVersion: v1
kind: Service
metadata:
  name: s3
spec:
  selector: { app.kubernetes.io/name: s3 }
  ports: [{ port: 8333 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: s3
spec:
  serviceName: s3
  selector:
    matchLabels: { app.kubernetes.io/name: s3 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: s3 }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: s3
          image: chrislusf/seaweedfs:4.18
          # Only the S3 gateway checks a password, so the parts behind it stay inside the pod.
          args:
            - server
            - -dir=/data
            - -ip=127.0.0.1
            - -ip.bind=127.0.0.1
            - -master.telemetry=false
            - -master.volumeSizeLimitMB=1024
            - -volume.max=0
            - -volume.preStopSeconds=0
            - -s3
            - -s3.ip.bind=0.0.0.0
            - -s3.port=8333
            - -s3.port.iceberg=0
            - -s3.iam=false
          envFrom: [{ secretRef: { name: clickmill-s3 } }]
          readinessProbe:
            httpGet: { path: /healthz, port: 8333 }
            timeoutSeconds: 10
          resources:
            requests: { cpu: "1", memory: 2Gi }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 200Gi } }

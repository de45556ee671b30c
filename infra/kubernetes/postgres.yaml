apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  selector: { app.kubernetes.io/name: postgres }
  ports: [{ port: 5432 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: { app.kubernetes.io/name: postgres }
  template:
    metadata:
      labels: { app.kubernetes.io/name: postgres }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsUser: 999, runAsGroup: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: postgres
          image: postgres:17
          args: [postgres, -c, listen_addresses=0.0.0.0, -c, port=5432]
          env:
            - { name: POSTGRES_USER, value: clickmill }
            - name: POSTGRES_PASSWORD
              valueFrom: { secretKeyRef: { name: clickmill, key: POSTGRES_PASSWORD } }
            - { name: POSTGRES_DB, value: prefect }
            - { name: POSTGRES_INITDB_ARGS, value: --auth-host=scram-sha-256 }
            # Not the volume's own folder, which belongs to root and holds lost+found.
            - { name: PGDATA, value: /var/lib/postgresql/data/cluster }
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=clickmill, --dbname=mlflow]
            timeoutSeconds: 10
          resources:
            requests: { cpu: 250m, memory: 512Mi }
          volumeMounts:
            - { name: data, mountPath: /var/lib/postgresql/data }
            - { name: databases, mountPath: /docker-entrypoint-initdb.d }
      volumes:
        - { name: databases, configMap: { name: databases } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 20Gi } }

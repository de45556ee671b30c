apiVersion: v1
kind: Service
metadata:
  name: prefect
spec:
  selector: { app.kubernetes.io/name: prefect }
  ports: [{ port: 4200 }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefect
spec:
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: prefect }
  template:
    metadata:
      labels: { app.kubernetes.io/name: prefect }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsUser: 10001 }
      containers:
        - name: prefect
          image: clickmill
          args: [prefect, server, start, --host=0.0.0.0, --port=4200]
          envFrom: [{ configMapRef: { name: clients } }]
          env:
            - name: PGPASSWORD
              valueFrom: { secretKeyRef: { name: clickmill, key: POSTGRES_PASSWORD } }
            - name: PASSWORD
              valueFrom: { secretKeyRef: { name: clickmill, key: PREFECT_PASSWORD } }
            - { name: PREFECT_SERVER_API_AUTH_STRING, value: "admin:$(PASSWORD)" }
            - name: PREFECT_SERVER_DATABASE_CONNECTION_URL
              value: postgresql+asyncpg://clickmill@postgres:5432/prefect
            - { name: PREFECT_SERVER_UI_API_URL, value: "http://127.0.0.1:4200/api" }
            - { name: PREFECT_UI_STATIC_DIRECTORY, value: /tmp/prefect-ui }
          readinessProbe:
            httpGet: { path: /api/health, port: 4200 }
            timeoutSeconds: 10
          resources:
            requests: { cpu: 500m, memory: 1Gi }

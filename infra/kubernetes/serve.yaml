apiVersion: v1
kind: Service
metadata:
  name: serve
spec:
  selector: { app.kubernetes.io/name: serve }
  ports: [{ port: 8000 }]
---
# Each pod keeps a copy of its model on its own volume, and starts from it while MLflow is down.
# Until the model has a champion, the pods end with a message and are started again.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: serve
spec:
  serviceName: serve
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: serve }
  template:
    metadata:
      labels: { app.kubernetes.io/name: serve }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: serve
          image: clickmill
          args:
            - clickmill
            - serve
            - models:/criteo@champion
            - --host=0.0.0.0
            - --port=8000
            - --workers=2
          envFrom: [{ configMapRef: { name: clients } }]
          env:
            - name: CLICKMILL_SERVE_TOKEN
              valueFrom: { secretKeyRef: { name: clickmill, key: SERVE_TOKEN } }
            - name: MLFLOW_TRACKING_PASSWORD
              valueFrom: { secretKeyRef: { name: clickmill, key: MLFLOW_PASSWORD } }
            - { name: CLICKMILL_WORKDIR, value: /home/clickmill/work }
            - { name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000" }
            - { name: MLFLOW_TRACKING_USERNAME, value: admin }
          # Ten minutes to fetch and load a large model.
          startupProbe:
            httpGet: { path: /health, port: 8000 }
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /health, port: 8000 }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: 8000 }
            timeoutSeconds: 10
            failureThreshold: 12
          # The Service goes on sending requests for a moment after a pod is told to end.
          lifecycle:
            preStop: { exec: { command: [sleep, "5"] } }
          # Each worker holds the model, and two of them during a swap.
          resources:
            requests: { cpu: "2", memory: 4Gi }
          volumeMounts:
            - { name: home, mountPath: /home/clickmill }
  volumeClaimTemplates:
    - metadata: { name: home }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 20Gi } }

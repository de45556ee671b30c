apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: { app.kubernetes.io/name: mlflow }
  ports: [{ port: 5000 }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: mlflow }
  template:
    metadata:
      labels: { app.kubernetes.io/name: mlflow }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsUser: 10001 }
      initContainers:
        - name: bucket
          image: clickmill
          command:
            - python
            - -c
            - |
              import boto3
              s3 = boto3.client("s3")
              if "clickmill" not in [bucket["Name"] for bucket in s3.list_buckets().get("Buckets", [])]:
                  s3.create_bucket(Bucket="clickmill")
          envFrom: [{ configMapRef: { name: clients } }, { secretRef: { name: clickmill-s3 } }]
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
      containers:
        - name: mlflow
          image: clickmill
          args:
            - mlflow
            - server
            - --app-name=basic-auth
            - --backend-store-uri=postgresql+psycopg2://clickmill@postgres:5432/mlflow
            - --artifacts-destination=s3://clickmill/mlflow
            - --host=0.0.0.0
            - --port=5000
            - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
            - --workers=1
          envFrom: [{ configMapRef: { name: clients } }, { secretRef: { name: clickmill-s3 } }]
          env:
            - name: PGPASSWORD
              valueFrom: { secretKeyRef: { name: clickmill, key: POSTGRES_PASSWORD } }
            - name: MLFLOW_AUTH_ADMIN_PASSWORD
              valueFrom: { secretKeyRef: { name: clickmill, key: MLFLOW_PASSWORD } }
            - name: MLFLOW_FLASK_SERVER_SECRET_KEY
              valueFrom: { secretKeyRef: { name: clickmill, key: MLFLOW_SECRET_KEY } }
            - { name: MLFLOW_AUTH_CONFIG_PATH, value: /etc/clickmill/mlflow-auth.ini }
            - { name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false" }
          readinessProbe:
            httpGet:
              path: /health
              port: 5000
              httpHeaders: [{ name: Host, value: "mlflow:5000" }]
            timeoutSeconds: 10
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          volumeMounts:
            - { name: auth, mountPath: /etc/clickmill }
      volumes:
        - { name: auth, configMap: { name: mlflow-auth } }
---
# Never due. After an upgrade of the image: kubectl create job --from=cronjob/mlflow-upgrade NAME
apiVersion: batch/v1
kind: CronJob
metadata:
  name: mlflow-upgrade
spec:
  schedule: "@yearly"
  suspend: true
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            { runAsNonRoot: true, runAsUser: 10001, seccompProfile: { type: RuntimeDefault } }
          containers:
            - name: upgrade
              image: clickmill
              args: [mlflow, db, upgrade, "postgresql+psycopg2://clickmill@postgres:5432/mlflow"]
              envFrom: [{ configMapRef: { name: clients } }]
              env:
                - name: PGPASSWORD
                  valueFrom: { secretKeyRef: { name: clickmill, key: POSTGRES_PASSWORD } }
              securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }

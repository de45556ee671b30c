apiVersion: v1
kind: ServiceAccount
metadata:
  name: worker
---
# All that the launcher asks of the API server. The jobs' own pods get no token.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: launch-jobs
rules:
  - { apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [create, get, delete] }
  - { apiGroups: [""], resources: [pods, events], verbs: [list] }
  - { apiGroups: [""], resources: [pods/log], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: launch-jobs
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: launch-jobs }
subjects: [{ kind: ServiceAccount, name: worker }]
---
# Recipes and click logs. Only the worker reads them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: logs
spec:
  accessModes: [ReadWriteOnce]
  resources: { requests: { storage: 100Gi } }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: worker
  selector:
    matchLabels: { app.kubernetes.io/name: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: worker }
    spec:
      serviceAccountName: worker
      securityContext: { runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      # The pause container then reaps what a killed flow run leaves behind.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 60
      containers:
        - name: worker
          image: clickmill
          args: [prefect, worker, start, --pool=clickmill, --type=process, --with-healthcheck]
          envFrom: [{ configMapRef: { name: clients } }, { secretRef: { name: clickmill-s3 } }]
          env:
            - name: MLFLOW_TRACKING_PASSWORD
              valueFrom: { secretKeyRef: { name: clickmill, key: MLFLOW_PASSWORD } }
            - name: PASSWORD
              valueFrom: { secretKeyRef: { name: clickmill, key: PREFECT_PASSWORD } }
            - { name: PREFECT_API_AUTH_STRING, value: "admin:$(PASSWORD)" }
            - { name: CLICKMILL_STORE, value: "s3://clickmill/stages" }
            - { name: CLICKMILL_WORKDIR, value: /home/clickmill/work }
            - { name: CLICKMILL_MLFLOW_UI_URL, value: "http://127.0.0.1:5000" }
            - { name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000" }
            - { name: MLFLOW_TRACKING_USERNAME, value: admin }
            - { name: PREFECT_API_URL, value: "http://prefect:4200/api" }
            - { name: PREFECT_UI_URL, value: "http://127.0.0.1:4200" }
            - { name: PREFECT_WORKER_WEBSERVER_HOST, value: 0.0.0.0 }
            - { name: PREFECT_WORKER_WEBSERVER_PORT, value: "8081" }
          readinessProbe:
            httpGet: { path: /health, port: 8081 }
            timeoutSeconds: 10
          # Preprocessing and features run here.
          resources:
            requests: { cpu: "4", memory: 8Gi }
          volumeMounts:
            - { name: home, mountPath: /home/clickmill }
            - { name: logs, mountPath: /logs }
      volumes:
        - { name: logs, persistentVolumeClaim: { claimName: logs } }
  volumeClaimTemplates:
    - metadata: { name: home }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 50Gi } }

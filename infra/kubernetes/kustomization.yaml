# PostgreSQL, S3, MLflow, Prefect with a worker that launches Volcano jobs, and the model server.
# The Secrets are not here: docs/cluster.md says how to make them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: clickmill

resources:
  - namespace.yaml
  - postgres.yaml
  - s3.yaml
  - mlflow.yaml
  - prefect.yaml
  - worker.yaml
  - serve.yaml

images:
  - name: clickmill
    newName: registry.example/clickmill
    newTag: 0.2.0

configMapGenerator:
  - name: clients
    literals:
      - AWS_ENDPOINT_URL=http://s3:8333
      - AWS_DEFAULT_REGION=us-east-1
      - AWS_EC2_METADATA_DISABLED=true
      - DO_NOT_TRACK=1
      - MLFLOW_DISABLE_TELEMETRY=true
      - PREFECT_SERVER_ANALYTICS_ENABLED=false
  - name: databases
    literals:
      - databases.sql=CREATE DATABASE mlflow;
  - name: mlflow-auth
    files: [mlflow-auth.ini]

patches:
  - path: harden.yaml
    target: { kind: (Deployment|StatefulSet) }

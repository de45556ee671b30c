# PostgreSQL, S3, MLflow, Prefect with a worker, and the model server. See docs/cluster.md.
name: clickmill

x-clickmill: &clickmill
  image: ${CLICKMILL_IMAGE:-clickmill}
  restart: unless-stopped

x-quiet: &quiet
  DO_NOT_TRACK: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: clickmill
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set S3_PASSWORD}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-checks: &checks
  interval: 5s
  timeout: 10s
  retries: 12
  start_period: 2m

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    command: [postgres, -c, listen_addresses=0.0.0.0, -c, port=5432]
    environment:
      POSTGRES_USER: clickmill
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
      POSTGRES_DB: prefect
      POSTGRES_INITDB_ARGS: --auth-host=scram-sha-256
      PGDATA: /var/lib/postgresql/data
    configs:
      - { source: databases, target: /docker-entrypoint-initdb.d/databases.sql }
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *checks
      test: [CMD, pg_isready, --host=postgres, --port=5432, --username=clickmill, --dbname=mlflow]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway checks a password, so the parts behind it stay inside the container.
    command:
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
    environment: *s3-keys
    volumes: ["s3:/data"]
    ports: ["127.0.0.1:8333:8333"]
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://s3:8333/healthz"]

  bucket:
    <<: *clickmill
    build: ..
    restart: "no"
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "clickmill" not in [bucket["Name"] for bucket in s3.list_buckets().get("Buckets", [])]:
            s3.create_bucket(Bucket="clickmill")
    environment: *s3-client
    depends_on:
      s3: { condition: service_healthy }

  mlflow:
    <<: *clickmill
    command:
      - mlflow
      - server
      - --app-name=basic-auth
      - --backend-store-uri=postgresql+psycopg2://clickmill@postgres:5432/mlflow
      - --artifacts-destination=s3://clickmill/mlflow
      - --host=0.0.0.0
      - --port=5000
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      - --workers=1
    environment:
      <<: [*quiet, *s3-client]
      # Here rather than in the address, which ends up in logs and process lists.
      PGPASSWORD: ${POSTGRES_PASSWORD}
      MLFLOW_AUTH_CONFIG_PATH: /etc/clickmill/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?set MLFLOW_PASSWORD, 12 characters or more}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?set MLFLOW_SECRET_KEY to random text}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    configs:
      - { source: mlflow-auth, target: /etc/clickmill/mlflow-auth.ini }
    ports: ["127.0.0.1:5000:5000"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://mlflow:5000/health')"]
    depends_on:
      postgres: { condition: service_healthy }
      bucket: { condition: service_completed_successfully }

  prefect:
    <<: *clickmill
    command: [prefect, server, start, --host=0.0.0.0, --port=4200]
    environment:
      <<: *quiet
      PGPASSWORD: ${POSTGRES_PASSWORD}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://clickmill@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set PREFECT_PASSWORD}
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_UI_STATIC_DIRECTORY: /tmp/prefect-ui
    ports: ["127.0.0.1:4200:4200"]
    healthcheck:
      <<: *checks
      test:
        [CMD, python, -c, "import urllib.request as r; r.urlopen('http://prefect:4200/api/health')"]
    depends_on:
      postgres: { condition: service_healthy }
      bucket: { condition: service_completed_successfully }

  worker:
    <<: *clickmill
    command: [prefect, worker, start, --pool=clickmill, --type=process, --with-healthcheck]
    init: true
    shm_size: 2gb
    # Time for a training job to save a checkpoint.
    stop_grace_period: 1m
    environment:
      <<: [*quiet, *s3-client]
      CLICKMILL_STORE: s3://clickmill/stages
      CLICKMILL_WORKDIR: /home/clickmill/work
      CLICKMILL_MLFLOW_UI_URL: http://127.0.0.1:5000
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD}
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD}
      PREFECT_UI_URL: http://127.0.0.1:4200
      PREFECT_WORKER_WEBSERVER_HOST: 0.0.0.0
      PREFECT_WORKER_WEBSERVER_PORT: "8081"
    volumes:
      - worker:/home/clickmill
      - ${CLICKMILL_LOGS:?set CLICKMILL_LOGS to the folder of your recipes and click logs}:/logs:ro
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://worker:8081/health')"]
    depends_on:
      mlflow: { condition: service_healthy }
      prefect: { condition: service_healthy }

  # Start it once there is a champion: docker compose --profile serve up --detach
  serve:
    <<: *clickmill
    profiles: [serve]
    command:
      - clickmill
      - serve
      - models:/${CLICKMILL_MODEL:-criteo}@champion
      - --host=0.0.0.0
      - --port=8000
      - --workers=2
    init: true
    stop_grace_period: 30s
    environment:
      <<: *quiet
      CLICKMILL_SERVE_TOKEN: ${SERVE_TOKEN:-}
      CLICKMILL_WORKDIR: /home/clickmill/work
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD}
    # It holds the copy that the server starts from while MLflow is down.
    volumes: ["serve:/home/clickmill"]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://serve:8000/health')"]

configs:
  databases:
    content: CREATE DATABASE mlflow;
  mlflow-auth:
    content: |
      [mlflow]
      default_permission = READ
      database_uri = postgresql+psycopg2://clickmill@postgres:5432/mlflow
      admin_username = admin
      auth_cache_ttl_seconds = 60

volumes:
  postgres:
  s3:
  worker:
  serve:

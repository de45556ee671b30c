# What every service has in common.
- { op: add, path: /spec/template/spec/securityContext/runAsNonRoot, value: true }
- { op: add, path: /spec/template/spec/securityContext/seccompProfile, value: { type: RuntimeDefault } }
# A Service named mlflow or prefect would set variables such as MLFLOW_PORT, which they misread.
- { op: add, path: /spec/template/spec/enableServiceLinks, value: false }
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }

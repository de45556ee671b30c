apiVersion: v1
kind: Namespace
metadata:
  name: clickmill
  labels:
    # Whoever may create jobs here can still not mount a node's folders or run as root.
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# No other namespace reaches the services, but `kubectl port-forward` does. Volcano gives each job
# a policy of its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: own-pods-only
spec:
  podSelector:
    matchExpressions:
      - { key: app.kubernetes.io/name, operator: In, values: [postgres, s3, mlflow, prefect, worker] }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: {} }]

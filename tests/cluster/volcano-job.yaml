# Stands in for Volcano's own definition, so that an API server without Volcano can hold its jobs.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: jobs.batch.volcano.sh
spec:
  group: batch.volcano.sh
  scope: Namespaced
  names: { kind: Job, plural: jobs, shortNames: [vcjob] }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema: { type: object, x-kubernetes-preserve-unknown-fields: true }

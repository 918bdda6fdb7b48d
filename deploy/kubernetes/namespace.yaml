apiVersion: v1
kind: Namespace
metadata:
  name: keepline
  labels:
    pod-security.kubernetes.io/enforce: restricted

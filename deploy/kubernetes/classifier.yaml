apiVersion: apps/v1
kind: Deployment
metadata:
  name: classifier
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: classifier }
  template:
    metadata:
      labels: { app.kubernetes.io/name: classifier }
      annotations: { prometheus.io/scrape: "true" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 20
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: classifier }
      containers:
        - name: classifier
          image: keepline
          args: [worker, classifier, --listen, "0.0.0.0:9464"]
          env:
            - { name: KEEPLINE_CONFIG, value: /etc/keepline/keepline.toml }
            - { name: KEEPLINE_STREAMS_REPLICAS, value: "3" }
            - name: KEEPLINE_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: passwords, key: KEEPLINE_NATS_PASSWORD }
          ports:
            - { name: classifier, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /healthz, port: classifier }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: classifier }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: classifier }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 384Mi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/keepline, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: settings
          configMap: { name: keepline }
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: classifier
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: classifier }

apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: gateway }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gateway }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 135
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
            matchLabels: { app.kubernetes.io/name: gateway }
      containers:
        - name: gateway
          image: keepline
          args: [gateway, --listen, "0.0.0.0:8787"]
          env:
            - { name: KEEPLINE_CONFIG, value: /etc/keepline/keepline.toml }
            # Long enough for a model to finish its reply.
            - { name: KEEPLINE_DRAIN_SECONDS, value: "120" }
            - name: KEEPLINE_GATEWAY_KEYS
              valueFrom:
                secretKeyRef: { name: passwords, key: KEEPLINE_GATEWAY_KEYS }
            - name: KEEPLINE_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: passwords, key: KEEPLINE_NATS_PASSWORD }
          ports:
            - { name: probes, containerPort: 9464 }
            - { name: http, containerPort: 8787 }
          # The Service goes on sending requests for a moment after the pod is told to stop.
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
          startupProbe:
            httpGet: { path: /healthz, port: probes }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: probes }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: probes }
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
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: gateway }
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: { app.kubernetes.io/name: gateway }
  ports:
    - { name: http, port: 8787, targetPort: http }

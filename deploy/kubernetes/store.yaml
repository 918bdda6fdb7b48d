# Each pod is a store node: a whole replica, on a volume of its own. The volume must be a block device, never NFS.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: store
spec:
  replicas: 2
  serviceName: store
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: store }
  template:
    metadata:
      labels: { app.kubernetes.io/name: store }
      annotations: { prometheus.io/scrape: "true" }
    spec:
      # LMDB tells its readers apart by process id.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 20
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: store }
      containers:
        - name: externalizer
          image: keepline
          args: [worker, externalizer, --listen, "0.0.0.0:9464"]
          env:
            - { name: KEEPLINE_CONFIG, value: /etc/keepline/keepline.toml }
            - { name: KEEPLINE_STREAMS_REPLICAS, value: "3" }
            - name: KEEPLINE_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: passwords, key: KEEPLINE_NATS_PASSWORD }
          ports:
            - { name: externalizer, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /healthz, port: externalizer }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: externalizer }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: externalizer }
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
            - { name: store, mountPath: /data }
        - name: assembler
          image: keepline
          args: [worker, assembler, --listen, "0.0.0.0:9465"]
          env:
            - { name: KEEPLINE_CONFIG, value: /etc/keepline/keepline.toml }
            - { name: KEEPLINE_STREAMS_REPLICAS, value: "3" }
            - name: KEEPLINE_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: passwords, key: KEEPLINE_NATS_PASSWORD }
          ports:
            - { name: assembler, containerPort: 9465 }
          startupProbe:
            httpGet: { path: /healthz, port: assembler }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: assembler }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: assembler }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/keepline, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            - { name: store, mountPath: /data }
      volumes:
        - name: settings
          configMap: { name: keepline }
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: store
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: store }
  ports:
    - { name: externalizer, port: 9464 }
    - { name: assembler, port: 9465 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: store
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: store }

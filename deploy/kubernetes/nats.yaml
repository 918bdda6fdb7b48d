apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
spec:
  replicas: 3
  serviceName: nats-peers
  # No server is healthy until two are up.
  podManagementPolicy: Parallel
  # Lets a restarted server catch up before the next one goes.
  minReadySeconds: 10
  selector:
    matchLabels: { app.kubernetes.io/name: nats }
  template:
    metadata:
      labels: { app.kubernetes.io/name: nats }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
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
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: { app.kubernetes.io/name: nats }
      containers:
        - name: nats
          image: nats:2.15.1-alpine
          command: [nats-server, --config, /etc/nats/cluster.conf]
          envFrom:
            - secretRef: { name: passwords }
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: ROUTES
              value: >-
                ["nats://route:$(ROUTE_PASSWORD)@nats-0.nats-peers:6222",
                "nats://route:$(ROUTE_PASSWORD)@nats-1.nats-peers:6222",
                "nats://route:$(ROUTE_PASSWORD)@nats-2.nats-peers:6222"]
            - { name: GOMEMLIMIT, value: 3GiB }
          ports:
            - { name: client, containerPort: 4222 }
            - { name: route, containerPort: 6222 }
            - { name: monitor, containerPort: 8222 }
          startupProbe:
            httpGet: { path: /healthz, port: monitor }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: { path: "/healthz?js-enabled-only=true", port: monitor }
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: "/healthz?js-server-only=true", port: monitor }
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { cpu: "4", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/nats, readOnly: true }
            - { name: log, mountPath: /data }
      volumes:
        - name: config
          configMap: { name: nats }
  volumeClaimTemplates:
    - metadata:
        name: log
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  selector: { app.kubernetes.io/name: nats }
  ports:
    - { name: client, port: 4222 }
---
apiVersion: v1
kind: Service
metadata:
  name: nats-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: nats }
  ports:
    - { name: route, port: 6222 }
---
# Routes are for the servers alone, and monitoring has no sign-in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nats
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: nats }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 4222 }]
    - ports: [{ port: 6222 }]
      from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: nats }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nats
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: nats }

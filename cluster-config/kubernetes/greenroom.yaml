# Three nodes. Set `image` to where you pushed it, and then:
#
#   kubectl create secret generic greenroom \
#     --from-literal=cluster_secret="$(openssl rand -hex 32)" \
#     --from-literal=http_token="$(openssl rand -hex 32)"
#   kubectl apply --filename cluster-config/kubernetes/greenroom.yaml

# Gives each pod a name, by which the others find it.
apiVersion: v1
kind: Service
metadata:
  name: greenroom-peers
  labels: {app.kubernetes.io/name: greenroom}
spec:
  clusterIP: None
  # No pod is ready before it has found the others.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: greenroom}
  ports:
    - {name: peers, port: 7101, protocol: TCP}
    - {name: gossip, port: 7101, protocol: UDP}
---
# For clients. It leads to ready pods only.
apiVersion: v1
kind: Service
metadata:
  name: greenroom
  labels: {app.kubernetes.io/name: greenroom}
spec:
  selector: {app.kubernetes.io/name: greenroom}
  ports:
    - {name: http, port: 8101, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: greenroom
  labels: {app.kubernetes.io/name: greenroom}
spec:
  # A shard has three replicas, however many pods there are.
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: greenroom}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: greenroom
  labels: {app.kubernetes.io/name: greenroom}
spec:
  serviceName: greenroom-peers
  replicas: 3
  # Started in order, the first pod would wait for the second, and the second for the first.
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  minReadySeconds: 10
  selector:
    matchLabels: {app.kubernetes.io/name: greenroom}
  template:
    metadata:
      labels: {app.kubernetes.io/name: greenroom}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Open requests, the hand-over of its shards, and the stop of its actors.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels: {app.kubernetes.io/name: greenroom}
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: greenroom}
      containers:
        - name: greenroom
          image: greenroom:0.1.0
          env:
            - name: GREENROOM_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: GREENROOM_NODE_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # With IPv6 pod addresses, set both of these to "[::]:PORT".
            - name: GREENROOM_NODE_LISTEN
              value: "0.0.0.0:7101"
            - name: GREENROOM_HTTP_LISTEN
              value: "0.0.0.0:8101"
            # The founders by name, so that no number of later pods can found a cluster without them.
            - name: GREENROOM_CLUSTER_SEEDS
              value: "greenroom-0.greenroom-peers:7101,greenroom-1.greenroom-peers:7101,greenroom-2.greenroom-peers:7101"
            - name: GREENROOM_CLUSTER_BOOTSTRAP_EXPECT
              value: "3"
            - name: GREENROOM_CLUSTER_SECRET_FILE
              value: "/run/secrets/greenroom/cluster_secret"
            - name: GREENROOM_HTTP_TOKEN_FILE
              value: "/run/secrets/greenroom/http_token"
            # Longer than it takes to move a pod and its volume.
            - name: GREENROOM_ARCHITECT_REPLACE_AFTER
              value: "10m"
            - name: GREENROOM_LOG_FORMAT
              value: "json"
          ports:
            - {name: peers, containerPort: 7101, protocol: TCP}
            - {name: gossip, containerPort: 7101, protocol: UDP}
            - {name: http, containerPort: 8101}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          # Never /readyz: a restart does not bring back a majority.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            # Lets the service drop the pod before it closes its port. Needs Kubernetes 1.30.
            preStop:
              sleep: {seconds: 5}
          # No CPU limit: a throttled leader loses its leases.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/greenroom}
            - {name: secrets, mountPath: /run/secrets/greenroom, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: greenroom, defaultMode: 288} # 0440
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}

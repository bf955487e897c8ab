# SGLang with prefill and decode apart, and a collector beside each engine. Kubernetes 1.29 or later.
# Put your router in front of the engines' port 30000. Set the images and MODEL, and make the key first:
#   openssl rand -hex 32 | kubectl create secret generic kvforensics --from-file=key=/dev/stdin
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prefill
spec:
  serviceName: prefill-collectors
  podManagementPolicy: Parallel
  replicas: 2
  selector:
    matchLabels: {app: sglang, role: prefill}
  template:
    metadata:
      labels: {app: sglang, role: prefill}
    spec:
      # The probe and the collector talk only to their own user. SGLang's image runs as root, and has kernels in /root.
      securityContext: {runAsUser: 0, runAsGroup: 0}
      enableServiceLinks: false
      initContainers:
        # The engine's image needs no install: the probe uses only its Python, numpy and torch.
        - name: copy-probe
          image: kvforensics
          command:
            - python
            - -c
            - |
              import shutil, sys, kvforensics
              shutil.copytree(kvforensics.__path__[0], sys.argv[1] + "/kvforensics", dirs_exist_ok=True)
              shutil.copy(sys.argv[1] + "/kvforensics/__main__.py", sys.argv[1])
            - /probe
          volumeMounts:
            - {name: probe, mountPath: /probe}
        # A sidecar: it starts before the engine and ends after it. With no startupProbe, the engine never waits for it.
        - name: collector
          image: kvforensics
          restartPolicy: Always
          command:
            - kvforensics
            - collect
            - --output=/captures/prefill
            # The collector creates this, as it must own it. The volume itself belongs to root.
            - --socket-dir=/run/kvforensics/sockets
            # At a leak this creates the file, and the probes below take the engine out of service.
            - --on-finding=drain.sh /run/kvforensics/drained
            - --keep=10G
            - --key-file=/etc/kvforensics/key
            - --metrics=0.0.0.0:9400
            - --listen=0.0.0.0:9401
            # By default a capture has no text: only keyed digests, with request ids, tenants, lengths and times.
            # `--tensors=findings` adds the raw KV of the slots in each finding, so that `kvforensics explain --reveal`
            # can say what leaked. Raw KV is plaintext to anyone with the model: the victim's prompt then lies on this
            # volume and in its backups, pinned past rotation, and the key does not protect it.
            - --tensors=fingerprints
          ports:
            - {name: kv-metrics, containerPort: 9400}
            - {name: kv-peers, containerPort: 9401}
          # NVML without a GPU of its own. This needs NVIDIA's container runtime, and shows it all the node's GPUs.
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          # A pod that is not ready leaves its Services, so it gets no new connections.
          readinessProbe:
            exec: {command: [test, "!", -e, /run/kvforensics/drained]}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 1
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: socket, mountPath: /run/kvforensics}
            - {name: captures, mountPath: /captures}
            - {name: key, mountPath: /etc/kvforensics, readOnly: true}
      containers:
        # Yours as it is, with a wrapper before its command, a liveness probe and two more mounts.
        # It gets neither key nor capture.
        - name: engine
          image: lmsysorg/sglang:v1.0.1
          # Once it is drained, it does not start again in this pod.
          command:
            - sh
            - -c
            - test ! -e /run/kvforensics/drained && exec python3 /probe capture --socket-dir=/run/kvforensics/sockets -- "$@"
            - sh
          args: [python3, -m, sglang.launch_server, --model-path=MODEL, --host=0.0.0.0, --disaggregation-mode=prefill]
          ports:
            - {name: http, containerPort: 30000}
          # Half an hour to load the model. /health would generate a token each time.
          startupProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          # Connections that are open outlive readiness, and a router may call the pod by its address. This ends both.
          livenessProbe:
            exec: {command: [test, "!", -e, /run/kvforensics/drained]}
            periodSeconds: 2
            timeoutSeconds: 10
            terminationGracePeriodSeconds: 5
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: probe, mountPath: /probe, readOnly: true}
            - {name: socket, mountPath: /run/kvforensics}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # NCCL and the engine's processes need more than a container's 64 MiB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
        - {name: probe, emptyDir: {}}
        - {name: socket, emptyDir: {medium: Memory}}
        - {name: key, secret: {secretName: kvforensics, defaultMode: 0440}}
  # The evidence has to outlive a drained pod. Use block storage: HDF5 cannot be read while it is written over NFS.
  volumeClaimTemplates:
    - metadata: {name: captures}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 12Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: decode
spec:
  serviceName: decode-collectors
  podManagementPolicy: Parallel
  replicas: 2
  selector:
    matchLabels: {app: sglang, role: decode}
  template:
    metadata:
      labels: {app: sglang, role: decode}
    spec:
      securityContext: {runAsUser: 0, runAsGroup: 0}
      enableServiceLinks: false
      initContainers:
        - name: copy-probe
          image: kvforensics
          command:
            - python
            - -c
            - |
              import shutil, sys, kvforensics
              shutil.copytree(kvforensics.__path__[0], sys.argv[1] + "/kvforensics", dirs_exist_ok=True)
              shutil.copy(sys.argv[1] + "/kvforensics/__main__.py", sys.argv[1])
            - /probe
          volumeMounts:
            - {name: probe, mountPath: /probe}
        - name: collector
          image: kvforensics
          restartPolicy: Always
          command:
            - kvforensics
            - collect
            - --output=/captures/decode
            - --socket-dir=/run/kvforensics/sockets
            - --on-finding=drain.sh /run/kvforensics/drained
            - --keep=10G
            - --key-file=/etc/kvforensics/key
            - --metrics=0.0.0.0:9400
            - --peer=prefill-collectors:9401
            - --tensors=fingerprints
          ports:
            - {name: kv-metrics, containerPort: 9400}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          readinessProbe:
            exec: {command: [test, "!", -e, /run/kvforensics/drained]}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 1
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: socket, mountPath: /run/kvforensics}
            - {name: captures, mountPath: /captures}
            - {name: key, mountPath: /etc/kvforensics, readOnly: true}
      containers:
        - name: engine
          image: lmsysorg/sglang:v1.0.1
          command:
            - sh
            - -c
            - test ! -e /run/kvforensics/drained && exec python3 /probe capture --socket-dir=/run/kvforensics/sockets -- "$@"
            - sh
          args: [python3, -m, sglang.launch_server, --model-path=MODEL, --host=0.0.0.0, --disaggregation-mode=decode]
          ports:
            - {name: http, containerPort: 30000}
          startupProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [test, "!", -e, /run/kvforensics/drained]}
            periodSeconds: 2
            timeoutSeconds: 10
            terminationGracePeriodSeconds: 5
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: probe, mountPath: /probe, readOnly: true}
            - {name: socket, mountPath: /run/kvforensics}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
        - {name: probe, emptyDir: {}}
        - {name: socket, emptyDir: {medium: Memory}}
        - {name: key, secret: {secretName: kvforensics, defaultMode: 0440}}
  volumeClaimTemplates:
    - metadata: {name: captures}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 12Gi}
---
# Headless, so its name resolves to every prefill pod: to a new one too, before its engine takes requests.
apiVersion: v1
kind: Service
metadata:
  name: prefill-collectors
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: sglang, role: prefill}
  ports:
    - {name: kv-metrics, port: 9400}
    - {name: kv-peers, port: 9401}
---
apiVersion: v1
kind: Service
metadata:
  name: decode-collectors
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: sglang, role: decode}
  ports:
    - {name: kv-metrics, port: 9400}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: collectors
spec:
  podSelector:
    matchLabels: {app: sglang}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: sglang, role: decode}
      ports: [{port: 9401}]
    # Metrics need no password, so only Prometheus may read them.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9400}]
    # A policy closes all ports that it does not name, and these are the engine's. Delete this rule if you have a policy
    # for those already: it would open them to all.
    - ports:
        - {port: 1, endPort: 9399}
        - {port: 9402, endPort: 65535}
        - {protocol: UDP}

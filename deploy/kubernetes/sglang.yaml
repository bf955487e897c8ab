# SGLang with prefill and decode apart, and a collector beside each engine. Kubernetes 1.29 or later.
# Set the images and MODEL, and make the key first:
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
      # The probe and the collector talk only to their own user.
      securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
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
            - --socket-dir=/run/kvforensics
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
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: socket, mountPath: /run/kvforensics}
            - {name: captures, mountPath: /captures}
            - {name: key, mountPath: /etc/kvforensics, readOnly: true}
      containers:
        # Yours as it is, with the wrapper before its command and two more mounts. It gets neither key nor capture.
        - name: engine
          image: lmsysorg/sglang
          command: [python3, /probe, capture, --socket-dir=/run/kvforensics, --]
          args: [python3, -m, sglang.launch_server, --model-path=MODEL, --host=0.0.0.0, --disaggregation-mode=prefill]
          env:
            - {name: HOME, value: /tmp}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: probe, mountPath: /probe, readOnly: true}
            - {name: socket, mountPath: /run/kvforensics}
      volumes:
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
      securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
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
            - --socket-dir=/run/kvforensics
            - --keep=10G
            - --key-file=/etc/kvforensics/key
            - --metrics=0.0.0.0:9400
            - --peer=prefill-collectors:9401
            - --tensors=fingerprints
          ports:
            - {name: kv-metrics, containerPort: 9400}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: socket, mountPath: /run/kvforensics}
            - {name: captures, mountPath: /captures}
            - {name: key, mountPath: /etc/kvforensics, readOnly: true}
      containers:
        - name: engine
          image: lmsysorg/sglang
          command: [python3, /probe, capture, --socket-dir=/run/kvforensics, --]
          args: [python3, -m, sglang.launch_server, --model-path=MODEL, --host=0.0.0.0, --disaggregation-mode=decode]
          env:
            - {name: HOME, value: /tmp}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: probe, mountPath: /probe, readOnly: true}
            - {name: socket, mountPath: /run/kvforensics}
      volumes:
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

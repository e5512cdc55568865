# A job's pods need hostNetwork too, and the host's /run/bpcm mounted at /run/bpcm.
apiVersion: v1
kind: ConfigMap
metadata:
  name: bpcm
data:
  bpcm.toml: |
    history = "/var/lib/bpcm/history.db"
    # rails = ["eth1", "eth2"]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bpcm
spec:
  selector:
    matchLabels: {app: bpcm}
  template:
    metadata:
      labels: {app: bpcm}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: bpcm
          image: bpcm  # where you have pushed the Containerfile's image
          securityContext:
            # Kubernetes gives added capabilities to root alone.
            runAsUser: 0
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 1Gi}
          livenessProbe:
            exec: {command: [bpcm, status, --json]}
            periodSeconds: 60
            timeoutSeconds: 15
          volumeMounts:
            - {name: config, mountPath: /etc/bpcm, readOnly: true}
            - {name: socket, mountPath: /run/bpcm}
            - {name: state, mountPath: /var/lib/bpcm}
      volumes:
        - {name: config, configMap: {name: bpcm}}
        - {name: socket, hostPath: {path: /run/bpcm, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/bpcm, type: DirectoryOrCreate}}

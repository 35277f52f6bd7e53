apiVersion: v1
kind: ConfigMap
metadata:
  name: tensorsnoop
data:
  agent.toml: |
    [[targets]]
    command = "python|torchrun"

    [metrics]
    listen = "0.0.0.0:9877"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensorsnoop
spec:
  selector:
    matchLabels: {app: tensorsnoop}
  template:
    metadata:
      labels: {app: tensorsnoop}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9877"}
    spec:
      hostPID: true
      containers:
        - name: agent
          image: tensorsnoop  # Build it from deploy/Dockerfile, and push it to your registry.
          args: [agent, -c, /etc/tensorsnoop/agent.toml]
          ports:
            - {name: metrics, containerPort: 9877}
          resources:
            requests: {cpu: 50m, memory: 512Mi}
          securityContext:
            # The runtime's default profile lets a container read only processes that have the same one.
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_PTRACE, CHECKPOINT_RESTORE, DAC_READ_SEARCH]
          volumeMounts:
            - {name: settings, mountPath: /etc/tensorsnoop, readOnly: true}
            - {name: traces, mountPath: /var/lib/tensorsnoop}
      volumes:
        - name: settings
          configMap: {name: tensorsnoop}
        - name: traces
          hostPath: {path: /var/lib/tensorsnoop, type: DirectoryOrCreate}

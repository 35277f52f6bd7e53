apiVersion: v1
kind: ConfigMap
metadata:
  name: tensorsnoop
data:
  agent.toml: |
    [[targets]]
    command = "python|torchrun|ray::"

    [[targets]]
    executable = "python|tritonserver"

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
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9877"
        # The runtime's default profile lets a container read only processes that have the same one.
        # Kubernetes 1.30 and later turn this into the appArmorProfile field, which earlier ones refuse.
        container.apparmor.security.beta.kubernetes.io/agent: unconfined
    spec:
      hostPID: true
      # GPU nodes are tainted, and only pods that ask for a GPU are given a toleration.
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      # Where NVIDIA's runtime is not the default one, name it here to get the driver's figures.
      # runtimeClassName: nvidia
      containers:
        - name: agent
          image: tensorsnoop  # Build it from deploy/Dockerfile, and push it to your registry.
          args: [agent, -c, /etc/tensorsnoop/agent.toml]
          # These have NVIDIA's runtime add NVML to the container, and reserve no GPU.
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: 9877}
          resources:
            requests: {cpu: 50m, memory: 512Mi}
          securityContext:
            capabilities:
              drop: [ALL]
              # SYS_ADMIN is for perf-event uprobes. Remove it where `doctor` reports uprobe_multi links.
              add: [BPF, PERFMON, SYS_PTRACE, CHECKPOINT_RESTORE, DAC_READ_SEARCH, SYS_ADMIN]
          volumeMounts:
            - {name: settings, mountPath: /etc/tensorsnoop, readOnly: true}
            - {name: traces, mountPath: /var/lib/tensorsnoop}
      volumes:
        - name: settings
          configMap: {name: tensorsnoop}
        - name: traces
          hostPath: {path: /var/lib/tensorsnoop, type: DirectoryOrCreate}

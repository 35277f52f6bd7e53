groups:
  - name: tensorsnoop
    rules:
      - alert: TensorLeak
        # 100 KB a second is 8.6 GB a day.
        expr: tensorsnoop_site_growth_bytes_per_second > 100000
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.site }} leaks {{ $value | humanize1024 }}B/s on {{ $labels.device }} in process {{ $labels.pid }}"
      - alert: TracedProcessKilledForMemory
        expr: increase(tensorsnoop_process_ends_total{ending="oom_kill"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Run `tensorsnoop leaks -i /var/lib/tensorsnoop` on {{ $labels.instance }} to see what was live"
      - alert: TracedProcessDiedOfARefusal
        # Healthy jobs survive refusals, as in a search for a batch size, so those are left out.
        expr: increase(tensorsnoop_out_of_memory_deaths_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Run `tensorsnoop leaks -i /var/lib/tensorsnoop` on {{ $labels.instance }} to see why it ran out of memory"
      - alert: TrainingStepsStopped
        # Set the agent's stall_after above the longest evaluation or checkpoint, in which there are no steps either.
        expr: tensorsnoop_steps_stalled == 1
        labels:
          severity: warning
        annotations:
          summary: "Process {{ $labels.pid }} on {{ $labels.instance }} makes no more steps. Its stacks are in /var/lib/tensorsnoop"

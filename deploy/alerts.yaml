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

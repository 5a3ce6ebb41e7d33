groups:
  - name: skyweb
    rules:
      - alert: SkywebUnreachable
        expr: up{job="skyweb"} == 0
        for: 2m
        annotations:
          summary: The web server or its database does not answer, or the token has expired.
      - alert: SkywebSchedulerDown
        expr: skyweb_scheduler_alive == 0
        for: 1m
        annotations:
          summary: No scheduler is running, so no job starts.
      - alert: SkywebSchedulerSlow
        expr: histogram_quantile(0.99, rate(skyweb_scheduler_pass_seconds_bucket[10m])) > 2
        for: 10m
        annotations:
          summary: Passes take over 2 s, and every launch waits for them.
      - alert: SkywebDiskShort
        expr: skyweb_disk_free_bytes < 5 * 2^30
        for: 10m
        annotations:
          summary: The server has {{ $value | humanize1024 }}B free for {{ $labels.folder }}. Jobs wait if it fills.
      - alert: SkywebWorkersOut
        expr: skyweb_workers{status=~"LOST|FAILED"} > 0
        for: 10m
        annotations:
          summary: Pool {{ $labels.pool }} has {{ $value }} workers that are {{ $labels.status }}.
      - alert: SkywebLongWait
        expr: skyweb_longest_wait_seconds > 4 * 3600
        for: 10m
        annotations:
          summary: A job has waited {{ $value | humanizeDuration }} for pool {{ $labels.pool }}.
      - alert: SkywebGpuIdle
        expr: skyweb_gpu_utilization_ratio < 0.05
        for: 1h
        annotations:
          summary: A job holds GPU {{ $labels.gpu }} of {{ $labels.worker }} and does not use it.

# Example alert rules for Prometheus. They expect the scrape job to be named "tickwell".
groups:
  - name: tickwell
    rules:
      - alert: TickwellDown
        expr: up{job="tickwell"} == 0
        for: 30s
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} does not answer." }

      - alert: TickwellNotServing
        expr: tickwell_serving == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} is still copying, or has stopped on a loss." }

      - alert: TickwellSuspectSubjects
        expr: tickwell_cache_suspect_subjects > 0
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "{{ $value }} subjects of {{ $labels.cache }} wait for a recap." }

      - alert: TickwellDroppedMessages
        expr: increase(tickwell_messages_dropped_total[5m]) > 0
        labels: { severity: critical }
        annotations: { summary: "Subscribers of {{ $labels.instance }} have lost messages." }

      - alert: TickwellBusLoss
        expr: increase(tickwell_bus_losses_total[5m]) > 0 or increase(tickwell_bus_messages_unsent_total[5m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} may have lost messages on the bus." }

      - alert: TickwellPublishersWaiting
        expr: rate(tickwell_publisher_wait_seconds_total[1m]) > 0 or tickwell_waiting_publishers > 0
        for: 30s
        labels: { severity: critical }
        annotations: { summary: "A slow subscriber is holding publishers up." }

      - alert: TickwellSlowSessions
        expr: tickwell_slow_sessions > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $value }} sessions are behind." }

      - alert: TickwellCacheNearlyFull
        expr: >
          tickwell_cache_memory_bytes / tickwell_cache_memory_limit_bytes > 0.9
          or tickwell_cache_subjects / tickwell_cache_subjects_limit > 0.9
        labels: { severity: warning }
        annotations: { summary: "The cache {{ $labels.cache }} is over 90% of a limit." }

      - alert: TickwellDiskNearlyFull
        expr: (tickwell_spill_bytes + tickwell_journal_bytes) / tickwell_disk_limit_bytes > 0.9
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} is over 90% of max_disk." }

      - alert: TickwellDiskErrors
        expr: >
          increase(tickwell_spill_errors_total[5m]) > 0
          or increase(tickwell_journal_errors_total[5m]) > 0
          or tickwell_journal_damage_total > 0
        labels: { severity: critical }
        annotations: { summary: "The disk of {{ $labels.instance }} is failing; see its log." }

      - alert: TickwellDurableNeglected
        expr: tickwell_durable_oldest_age_seconds > 3600
        labels: { severity: warning }
        annotations: { summary: "A durable has kept a message for over an hour." }

      # A limit's series begins at its first refusal, which increase() alone would miss.
      - alert: TickwellLimitReached
        expr: >
          increase(tickwell_limit_refusals_total[5m]) > 0
          or (tickwell_limit_refusals_total unless tickwell_limit_refusals_total offset 5m)
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} refused something at {{ $labels.limit }}." }

      - alert: TickwellHistoryGap
        expr: tickwell_history_stopped == 1 or increase(tickwell_history_holes_total[5m]) > 0
        labels: { severity: warning }
        annotations: { summary: "The history of {{ $labels.instance }} has a gap; see its log." }

      - alert: TickwellAuditFailing
        expr: tickwell_audit_failing == 1
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot write its audit file, and lets nobody in." }

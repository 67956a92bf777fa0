# Example alert rules for Prometheus. docs/observability.md describes the metrics.
#
# They take the label `job` to name one cluster, and the first rule expects it to begin with
# "greenroom". The thresholds are starting points. To test: promtool test rules alerts.test.yml
groups:
  - name: greenroom-cluster
    rules:
      - alert: GreenroomNodeNotScraped
        expr: up{job=~"greenroom.*"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gives no metrics."

      # The lowest count: one node that is cut off sees every shard without a leader.
      - alert: GreenroomShardsLeaderless
        expr: min by (job) (greenroom_shards_leaderless and greenroom_shards > 0) > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} shards have no leader. Start the missing nodes on their data folders."

      - alert: GreenroomShardsUnderReplicated
        expr: max by (job) (greenroom_shards_under_replicated) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} shards are short of replicas. Restart no other node."

      - alert: GreenroomMembersMissing
        expr: min by (job) (greenroom_missing_members and greenroom_members > 0) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} members are not alive. `greenroom status` names them."

      - alert: GreenroomRosterLeaderless
        expr: max by (job) (greenroom_roster_has_leader) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The list of members has no leader, so no node can join or be replaced."

      - alert: GreenroomNodeNotReady
        expr: greenroom_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /readyz says why."

      # A rolling restart moves each lead about twice.
      - alert: GreenroomLeadsUnstable
        expr: max by (job) (increase(greenroom_raft_elections_total[15m]) / (greenroom_shards > 0)) > 5
        labels: { severity: warning }
        annotations:
          summary: "Shards keep electing leaders. Look for pauses, lost packets and slow disks."

      - alert: GreenroomMovesStuck
        expr: min by (job) (greenroom_shards_moving) > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Shards have been on the move for an hour. cluster.snapshot_rate may be too low."

      - alert: GreenroomDiskSlow
        expr: histogram_quantile(0.99, rate(greenroom_raft_write_seconds_bucket[5m])) > 0.4
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Syncs on {{ $labels.instance }} take up to {{ $value | humanizeDuration }}."

      - alert: GreenroomNeedsNodes
        expr: max by (job) (greenroom_desired_nodes) > max by (job) (greenroom_live_nodes)
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The architect wants {{ $value }} nodes. `greenroom scaling` says why."

      - alert: GreenroomDecisionAwaitsApproval
        expr: greenroom_decisions_awaiting_approval > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "A recommendation of {{ $labels.instance }} waits. See `greenroom scaling advice`."

  - name: greenroom-work
    rules:
      - alert: GreenroomRequestsFailing
        expr: |
          sum by (job) (rate(greenroom_http_request_seconds_count{
            route=~".*/v1/(cache|pools|entities|workflows|activities)/[^?]+", status=~"429|5..|abandoned"}[5m]))
          / sum by (job) (rate(greenroom_http_request_seconds_count{
            route=~".*/v1/(cache|pools|entities|workflows|activities)/[^?]+", status!~"401|403"}[5m]))
          > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests fail."

      - alert: GreenroomRequestsSlow
        expr: |
          histogram_quantile(0.99, sum by (job, le) (rate(greenroom_http_request_seconds_bucket{
            route=~".*/v1/(cache|pools|entities|workflows|activities)/[^?]+", status!~"401|403"}[5m])))
          > 0.4
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in a hundred takes over {{ $value | humanizeDuration }}."

      - alert: GreenroomSchedulerBlocked
        expr: greenroom_scheduler_stalled_seconds > 10
        labels: { severity: critical }
        annotations:
          summary: "A handler blocks scheduler {{ $labels.scheduler }} of {{ $labels.instance }}."

      - alert: GreenroomSchedulersSaturated
        expr: avg by (job, instance) (rate(greenroom_scheduler_busy_seconds_total[5m])) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The schedulers of {{ $labels.instance }} are {{ $value | humanizePercentage }} busy."

      - alert: GreenroomActorsRestarting
        expr: rate(greenroom_actor_restarts_total[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Actors keep failing on {{ $labels.instance }}. Its log names them."

      - alert: GreenroomActorGivenUp
        expr: increase(greenroom_actors_given_up_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "An actor on {{ $labels.instance }} has failed, and was not restarted."

      - alert: GreenroomMessagesLost
        expr: rate(greenroom_dead_letters_total[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Tells on {{ $labels.instance }} are not delivered: {{ $labels.reason }}."

      - alert: GreenroomRouteWithoutTargets
        expr: greenroom_router_healthy_targets == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} reaches no healthy pool {{ $labels.pool }}."

      - alert: GreenroomStatesLost
        expr: sum by (job, type) (increase(greenroom_lost_states_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Sharded actors of type {{ $labels.type }} have lost their states. The nodes' logs say why."

      - alert: GreenroomStatesDropped
        expr: sum by (job, type) (increase(greenroom_dropped_states_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Sharded actors of type {{ $labels.type }} were dropped early, for want of memory."

      - alert: GreenroomActivationsRefused
        expr: sum by (job, instance) (rate(greenroom_refused_activations_total[5m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is at its memory limit, and refuses new activations."

      - alert: GreenroomResourceUnhealthy
        expr: greenroom_resource_healthy == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The resource pool {{ $labels.pool }} of {{ $labels.instance }} fails its check."

      # Every node reports the whole queue, so these take the maximum, not the sum.
      - alert: GreenroomQueueBehind
        expr: max by (job, kind, queue) (greenroom_queue_wait_seconds unless greenroom_queue_paused == 1) > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Jobs of {{ $labels.queue }} have waited for {{ $value | humanizeDuration }}."

      - alert: GreenroomQueueNearlyFull
        expr: |
          max by (job, kind, queue) (
            (greenroom_queue_ready_jobs + greenroom_queue_delayed_jobs + greenroom_queue_running_jobs
              + greenroom_queue_dead_jobs) / greenroom_queue_capacity
          ) > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The queue {{ $labels.queue }} is {{ $value | humanizePercentage }} full."

      - alert: GreenroomDeadJobs
        expr: max by (job, kind, queue) (greenroom_queue_dead_jobs) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} jobs of {{ $labels.queue }} wait to be retried or discarded."

      - alert: GreenroomUnreadableJobs
        expr: max by (job, kind, queue) (greenroom_queue_unreadable_jobs) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "No node can decode {{ $value }} jobs of {{ $labels.queue }}. Deploy code that reads them."

      # Each node reports the shards that it leads, so counts take the sum and ages the maximum.
      - alert: GreenroomMessagesParked
        expr: sum by (job) (greenroom_parked_messages) > 0 and max by (job) (greenroom_parked_age_seconds) > 60
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} messages are parked. `greenroom parked list` says why."

      - alert: GreenroomInboxBehind
        expr: max by (job) (greenroom_inbox_age_seconds) > 30
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Messages have waited {{ $value | humanizeDuration }} for a target that does not keep up."

      - alert: GreenroomOutboxBehind
        expr: max by (job) (greenroom_outbox_age_seconds) > 30
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Messages have waited {{ $value | humanizeDuration }} for their targets' shards to take them."

      - alert: GreenroomMessagesPilingUp
        expr: sum by (job) (greenroom_inbox_messages + greenroom_outbox_messages) > 10000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} messages are on their way. The senders of a busy target are slowed, then refused."

      - alert: GreenroomWorkflowBlocked
        expr: sum by (job) (greenroom_blocked_workflows) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} workflows are blocked. `greenroom status` names some."

      - alert: GreenroomCompensationFailed
        expr: sum by (job) (greenroom_workflows_with_failed_compensations) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} workflows have a compensation that waits to be retried or dismissed."

# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: one node that is cut off is no outage, and one that is new hides none
    interval: 1m
    input_series:
      - { series: 'greenroom_shards{job="g",instance="a"}', values: 64x10 }
      - { series: 'greenroom_shards{job="g",instance="b"}', values: 64x10 }
      - { series: 'greenroom_shards{job="g",instance="new"}', values: 0x10 }
      - { series: 'greenroom_shards_leaderless{job="g",instance="a"}', values: 64x10 }
      - { series: 'greenroom_shards_leaderless{job="g",instance="b"}', values: 0x4 20x5 }
      - { series: 'greenroom_shards_leaderless{job="g",instance="new"}', values: 0x10 }
    alert_rule_test:
      - { eval_time: 4m, alertname: GreenroomShardsLeaderless }
      - eval_time: 7m
        alertname: GreenroomShardsLeaderless
        exp_alerts:
          - exp_labels: { job: g, severity: critical }
            exp_annotations:
              summary: 20 shards have no leader. Start the missing nodes on their data folders.

  - name: only requests that do work count as failing
    interval: 1m
    input_series:
      - series: 'greenroom_http_request_seconds_count{job="g",route="/v1/cache/{*key}",status="200"}'
        values: 0+900x30
      - series: 'greenroom_http_request_seconds_count{job="g",route="/v1/cache/{*key}",status="503"}'
        values: 0x14 100+100x15
      - series: 'greenroom_http_request_seconds_count{job="g",route="/readyz",status="503"}'
        values: 0+500x30
      - series: 'greenroom_http_request_seconds_count{job="g",route="/v1/workflows/{type}/{id}?wait",status="abandoned"}'
        values: 0+500x30
    alert_rule_test:
      - { eval_time: 14m, alertname: GreenroomRequestsFailing }
      - eval_time: 30m
        alertname: GreenroomRequestsFailing
        exp_alerts:
          - exp_labels: { job: g, severity: critical }
            exp_annotations: { summary: 10% of the requests fail. }

  - name: a queue that is behind alerts once for all nodes, unless it is paused
    interval: 1m
    input_series:
      - { series: 'greenroom_queue_wait_seconds{job="g",instance="a",kind="jobs",queue="mail"}', values: 600x10 }
      - { series: 'greenroom_queue_wait_seconds{job="g",instance="b",kind="jobs",queue="mail"}', values: 600x10 }
      - { series: 'greenroom_queue_wait_seconds{job="g",instance="a",kind="jobs",queue="held"}', values: 600x10 }
      - { series: 'greenroom_queue_paused{job="g",instance="a",kind="jobs",queue="held"}', values: 1x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: GreenroomQueueBehind
        exp_alerts:
          - exp_labels: { job: g, kind: jobs, queue: mail, severity: warning }
            exp_annotations: { summary: Jobs of mail have waited for 10m 0s. }

  - name: parked messages alert once for all nodes, and only when one has stayed
    interval: 1m
    input_series:
      - { series: 'greenroom_parked_messages{job="g",instance="a"}', values: 2x10 }
      - { series: 'greenroom_parked_messages{job="g",instance="b"}', values: 3x10 }
      - { series: 'greenroom_parked_age_seconds{job="g",instance="a"}', values: 1x10 }
      - { series: 'greenroom_parked_age_seconds{job="g",instance="b"}', values: 1x4 61+60x5 }
    alert_rule_test:
      - { eval_time: 4m, alertname: GreenroomMessagesParked }
      - eval_time: 7m
        alertname: GreenroomMessagesParked
        exp_alerts:
          - exp_labels: { job: g, severity: warning }
            exp_annotations: { summary: "5 messages are parked. `greenroom parked list` says why." }

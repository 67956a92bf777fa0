# Three nodes on one machine. Build the image, and then, in this folder:
#
#   mkdir -m 700 secrets
#   openssl rand -hex 32 >secrets/cluster_secret
#   openssl rand -hex 32 >secrets/http_token
#   chmod 644 secrets/*    # for the containers' user; the folder keeps others out
#   docker compose up --detach
#   docker compose exec a greenroom status

x-settings: &settings
  GREENROOM_CLUSTER_NAME: greenroom
  GREENROOM_CLUSTER_SEEDS: a:7101,b:7101,c:7101
  GREENROOM_CLUSTER_BOOTSTRAP_EXPECT: "3"
  GREENROOM_CLUSTER_SECRET_FILE: /run/secrets/cluster_secret
  GREENROOM_HTTP_TOKEN_FILE: /run/secrets/http_token

x-node: &node
  image: ${GREENROOM_IMAGE:-greenroom}
  restart: unless-stopped
  # Open requests, the hand-over of its shards, and the stop of its actors.
  stop_grace_period: 90s
  secrets: [cluster_secret, http_token]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, /usr/bin/greenroom, ready]
    interval: 5s
    timeout: 5s
    start_period: 60s

services:
  a:
    <<: *node
    environment:
      <<: *settings
      GREENROOM_NODE_NAME: a
    volumes: ["a:/var/lib/greenroom"]
    ports: ["127.0.0.1:${PORT_A-8101}:8101"]
  b:
    <<: *node
    environment:
      <<: *settings
      GREENROOM_NODE_NAME: b
    volumes: ["b:/var/lib/greenroom"]
    ports: ["127.0.0.1:${PORT_B-8102}:8101"]
  c:
    <<: *node
    environment:
      <<: *settings
      GREENROOM_NODE_NAME: c
    volumes: ["c:/var/lib/greenroom"]
    ports: ["127.0.0.1:${PORT_C-8103}:8101"]

volumes:
  a:
  b:
  c:

secrets:
  cluster_secret:
    file: ./secrets/cluster_secret
  http_token:
    file: ./secrets/http_token

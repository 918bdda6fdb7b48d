# One machine. Run ./make-passwords, then: docker compose up --build --wait
name: keepline

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-worker: &worker
  <<: *confined
  image: keepline:local
  pull_policy: never
  environment:
    KEEPLINE_CONFIG: /etc/keepline/keepline.toml
    KEEPLINE_NATS_PASSWORD: ${KEEPLINE_NATS_PASSWORD:?run ./make-passwords first}
  volumes:
    - ./keepline.toml:/etc/keepline/keepline.toml:ro
    - store:/data
  tmpfs: [/tmp]
  # LMDB tells its readers apart by process id, so all that open the store need one PID namespace.
  pid: service:store
  depends_on:
    nats: { condition: service_healthy }
    store: { condition: service_started }
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9464/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 5m
  stop_grace_period: 20s
  mem_limit: 2g

services:
  nats:
    <<: *confined
    image: nats:2.15.1-alpine
    command: [nats-server, --config, /etc/nats/single.conf]
    env_file: .env
    volumes:
      - ./nats:/etc/nats:ro
      - log:/data
    ports: ["127.0.0.1:4222:4222"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      start_period: 5m
    stop_grace_period: 30s

  # Builds the image, and holds the PID namespace so that one worker's restart does not end the others.
  store:
    <<: *confined
    image: keepline:local
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    init: true
    entrypoint: [sleep, infinity]
    network_mode: none

  classifier:
    <<: *worker
    command: [worker, classifier]
    volumes:
      - ./keepline.toml:/etc/keepline/keepline.toml:ro

  externalizer:
    <<: *worker
    command: [worker, externalizer]

  assembler:
    <<: *worker
    command: [worker, assembler]

  gateway:
    <<: *worker
    command: [gateway, --listen, "0.0.0.0:8787"]
    environment:
      KEEPLINE_CONFIG: /etc/keepline/keepline.toml
      KEEPLINE_NATS_PASSWORD: ${KEEPLINE_NATS_PASSWORD:?run ./make-passwords first}
      KEEPLINE_GATEWAY_KEYS: ${KEEPLINE_GATEWAY_KEYS:?run ./make-passwords first}
      # Long enough for a model to finish its reply.
      KEEPLINE_DRAIN_SECONDS: "120"
    stop_grace_period: 130s
    volumes:
      - ./keepline.toml:/etc/keepline/keepline.toml:ro
    ports: ["127.0.0.1:8787:8787"]

volumes:
  log:
  store:

# NATS, PostgreSQL and two workers. First: deploy/make-passwords > deploy/.env
name: rollq

x-rollq: &rollq
  image: rollq:0.3.0
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-client-passwords: &client-passwords
  NATS_PRODUCER_PASSWORD: ${NATS_PRODUCER_PASSWORD:?run deploy/make-passwords > deploy/.env}
  NATS_CONSUMER_PASSWORD: ${NATS_CONSUMER_PASSWORD:?}
  NATS_ADMIN_PASSWORD: ${NATS_ADMIN_PASSWORD:?}

services:
  nats:
    image: nats:2.15.1-alpine
    command: [nats-server, --config, /etc/rollq/nats.conf]
    environment:
      <<: *client-passwords
      NATS_EXPLORER_PASSWORD: ${NATS_EXPLORER_PASSWORD:?}
      NATS_VIEWER_PASSWORD: ${NATS_VIEWER_PASSWORD:?}
      NATS_WORKER_PASSWORD: ${NATS_WORKER_PASSWORD:?}
    ports: ["${NATS_LISTEN:-127.0.0.1:4222}:4222"]
    volumes: ["./config:/etc/rollq:ro", "nats:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  postgres:
    image: postgres:17.7-alpine
    command: [postgres, -c, shared_buffers=1GB, -c, max_wal_size=4GB]
    environment:
      POSTGRES_USER: rollq
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the server that initialises the database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, rollq]
      interval: 5s
      start_period: 60s
    stop_grace_period: 60s
    restart: unless-stopped

  worker:
    <<: *rollq
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [worker, --config, /etc/rollq/rollq.toml]
    environment:
      ROLLQ_URL: nats://nats:4222
      ROLLQ_USER: worker
      ROLLQ_PASSWORD: ${NATS_WORKER_PASSWORD:?}
      ROLLQ_DB: postgresql://rollq@postgres:5432/rollq
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      # For a payload store in S3, set these in .env. For a folder, add compose.payloads.yaml.
      ROLLQ_PAYLOADS:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_REGION:
      AWS_DEFAULT_REGION:
      AWS_ENDPOINT_URL:
      AWS_ENDPOINT_URL_S3:
      AWS_SERVER_SIDE_ENCRYPTION:
      AWS_SSE_KMS_KEY_ID:
      AWS_SSE_BUCKET_KEY_ENABLED:
      AWS_PROFILE:
      # Put these files in ./aws, readable by user 10001, and name them as /etc/aws/FILE.
      AWS_CA_BUNDLE:
      AWS_CONFIG_FILE:
      AWS_SHARED_CREDENTIALS_FILE:
    volumes: ["./config:/etc/rollq:ro", "./aws:/etc/aws:ro"]
    deploy: {replicas: 2}
    depends_on:
      nats: {condition: service_healthy}
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 5s
      start_period: 60s
    stop_grace_period: 45s
    restart: unless-stopped

  # docker compose run --rm smoke
  smoke:
    <<: *rollq
    profiles: [smoke]
    pull_policy: never
    entrypoint: [python, /smoke.py]
    environment:
      <<: *client-passwords
      ROLLQ_URL: nats://nats:4222
    volumes: ["./smoke.py:/smoke.py:ro"]

volumes:
  nats:
  postgres:

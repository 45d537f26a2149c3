# Adds a gateway for one experiment. docs/gateway.md describes it.
#
#   EXPERIMENT=sums-1 ENGINES="http://gpu-1:8000 http://gpu-2:8000" docker compose -f compose.yaml -f compose.gateway.yaml up
services:
  gateway:
    image: rollq:0.3.0
    pull_policy: never
    command: [gateway, "${EXPERIMENT:?name the experiment}", --host, 0.0.0.0, --http-port, "8080"]
    environment:
      ROLLQ_ENGINES: ${ENGINES:?give the URLs of the engines, with spaces between them}
      ROLLQ_URL: nats://nats:4222
      ROLLQ_USER: explorer
      ROLLQ_PASSWORD: ${NATS_EXPLORER_PASSWORD:?}
      ROLLQ_GATEWAY_TOKEN: ${GATEWAY_PASSWORD:?}
      ROLLQ_ENGINE_KEY:
    ports: ["${GATEWAY_LISTEN:-127.0.0.1:8430}:8430"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on:
      worker: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 5s
      start_period: 60s
    stop_grace_period: 60s
    restart: unless-stopped

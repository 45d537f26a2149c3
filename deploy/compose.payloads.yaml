# Keeps large writes in a folder of this machine. docs/payloads.md says how to prepare it.
#
#   ROLLQ_PAYLOADS=/data/payloads docker compose -f compose.yaml -f compose.payloads.yaml up
services:
  worker:
    environment:
      ROLLQ_PAYLOADS: ${ROLLQ_PAYLOADS:?set it to an absolute path}
    volumes:
      # At the same path as outside, which is where clients are told to look.
      - type: bind
        source: ${ROLLQ_PAYLOADS:?}
        target: ${ROLLQ_PAYLOADS:?}
        bind: {create_host_path: false}

"""The service: answers requests from NATS, and keeps all lasting state in SQL."""

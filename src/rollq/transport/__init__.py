"""The NATS connection and the wire protocol, which clients and workers share."""

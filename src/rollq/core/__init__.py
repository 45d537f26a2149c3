"""What clients and workers share: data types, formats, errors and the NATS connection."""

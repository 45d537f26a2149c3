"""What a worker tells its operator: health, metrics and logs."""

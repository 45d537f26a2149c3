"""What happens to experiences on their way into a buffer: operators and stages."""

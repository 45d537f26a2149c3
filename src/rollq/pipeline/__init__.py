"""What happens to experiences on their way into a buffer: operators, stages, and files in and out."""

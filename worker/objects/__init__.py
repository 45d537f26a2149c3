"""The payload store: a folder or an S3 bucket that holds the records of large writes."""

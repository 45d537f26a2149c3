"""Files and data sets into buffers, and buffers into files."""

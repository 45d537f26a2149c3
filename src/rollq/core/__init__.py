"""What every other layer uses: errors, limits, checks, and a buffer's config and filters."""

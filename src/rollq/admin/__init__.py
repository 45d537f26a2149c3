"""The client that looks at buffers and administers them."""

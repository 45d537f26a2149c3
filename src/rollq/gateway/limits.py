"""The gateway's fixed limits. docs/limits.md explains them."""

MAX_BODY_BYTES = 16 * 1024 * 1024
# Well under what an experience takes, since tools are stored with the turn.
MAX_DEPTH = 32
MAX_MESSAGES = 20_000
MAX_TOOLS = 1024
MAX_STOPS = 16
MAX_TOKENS = 2**31 - 1
MAX_WAIT_SECONDS = 60

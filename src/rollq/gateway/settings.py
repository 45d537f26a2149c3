"""What `rollq gateway` is told."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Settings:
    engines: list[str]
    host: str = "127.0.0.1"
    port: int = 8430
    token: str | None = field(default=None, repr=False)
    """For harnesses. Without one, their routes are off."""
    model: str | None = None
    engine_key: str | None = field(default=None, repr=False)
    experts_per_token: int | None = None
    engine_timeout: float = 600.0
    timeout: float = 30.0
    """How long a call waits for rollq, or for any engine to be up."""
    keep_alive: float = 10.0
    http_port: int | None = None

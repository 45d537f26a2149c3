"""The one error that reaches a caller. Each API gives it its own form."""

import logging

import rollq

log = logging.getLogger("rollq.gateway")


class Refusal(Exception):
    """Its message is shown to an agent, so it names no address and no secret."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)


def uncapturable(what: str) -> Refusal:
    return Refusal(400, "unsupported", f"{what} cannot be captured for training, so the gateway refuses it")


def bad_key() -> Refusal:
    return Refusal(401, "invalid_api_key", "the API key is not that of an open episode")


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case rollq.TooLarge():
            return Refusal(413, "episode_too_large", error.message)
        case rollq.Unavailable():
            log.warning("rollq is unavailable: %s", error)
            return Refusal(503, "store_unavailable", "the gateway cannot reach its store; try again")
        case rollq.RollqError():
            log.error("rollq refused a request: %s", error)
        case _:
            log.error("a request failed", exc_info=error)
    return Refusal(500, "internal_error", "the gateway failed; its log says why")

"""Exceptions whose messages are addressed to the user."""


class TransRenderError(Exception):
    """Raised for a problem that the user can fix. Commands print its message without a traceback."""


class DirectoryLockedError(TransRenderError):
    """Raised when another run holds a directory's lock and the caller does not wait."""


class FailedCasesError(TransRenderError):
    """Raised after a prediction run in which cases failed. `causes` maps each one's name to its error message."""

    def __init__(self, causes: dict[str, str]) -> None:
        self.causes = causes
        listing = "".join(f"\n  {name}: {message}" for name, message in causes.items())
        super().__init__(f"{'One case has' if len(causes) == 1 else f'{len(causes)} cases have'} no new mask:{listing}")


def summarize_error(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type name if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__

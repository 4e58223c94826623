"""The errors that users can cause. Each says in one line what is wrong."""


class StartupError(ValueError):
    """The engine can't start with this model, these settings or this machine."""


class RequestError(ValueError):
    """A request is invalid. No other request is affected."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"


class InputFileError(ValueError):
    """A file that the user named can't be read, or doesn't hold what it should."""


class EngineStoppedError(RuntimeError):
    """The engine was closed, or its step loop failed."""

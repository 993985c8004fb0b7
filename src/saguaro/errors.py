"""The errors that a user can meet."""


class SaguaroError(Exception):
    """The base of them all. The message names the cause."""


class OptionError(SaguaroError, ValueError, TypeError):
    """An option is unknown, of the wrong type or out of range."""


class PromptError(SaguaroError, ValueError):
    """A prompt, a conversation or a file of them cannot be used."""


class PromptTooLong(PromptError):
    """It does not fit the context."""

    tokens: int | None = None  # that the prompt has; None if it is so long that it was not counted to its end
    limit = 0  # the tokens that the context holds

    def measuring(self, tokens: int | None, limit: int) -> "PromptTooLong":
        self.tokens, self.limit = tokens, limit
        return self


class ModelError(SaguaroError):
    """A checkpoint is missing, damaged or unsupported, or does not suit its partner."""


class CapacityError(SaguaroError):
    """The job does not fit this machine."""


class DeviceError(SaguaroError):
    """A GPU has failed its self-check, so its logits cannot be trusted."""


class SpeculatorError(SaguaroError):
    """The speculator could not be started or reached."""


class RankError(SaguaroError):
    """A tensor-parallel rank could not start, or was lost. The engine cannot go on."""

"""Errors that are shown to the user as one line, without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


class UnreadableImage(Exception):
    """Bytes that do not decode to an image. The message is the reason."""

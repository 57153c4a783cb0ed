"""What can go wrong while checking a kernel."""


class VerifyError(Exception):
    """A check could not be made, or failed. The message is meant for the user."""


class SetupError(VerifyError):
    """Something that the guest needs is missing from the host."""


class StepFailed(VerifyError):
    """The guest ran a step and reported that it failed."""


class LostGuest(VerifyError):
    """The guest panicked, reset or hung instead of reporting."""


class BadInput(VerifyError):
    """A file or an option that cannot be used. The message is one line, with the remedy."""

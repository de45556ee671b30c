"""Errors whose message is the whole story, so they are shown without a traceback."""


class ClickmillError(Exception):
    """A failure that trying again will not cure. Exit status 1."""


class UserError(ClickmillError, ValueError):
    """The user's input is wrong. The message names cause, place and fix. Exit status 2."""


class LaterFormat(UserError):
    """A later release has written what is being read."""

    @classmethod
    def refuse(cls, what: str, version: int, newest: int) -> None:
        if version > newest:
            raise cls(
                f"{what} has format version {version}, and this release reads up to {newest}. "
                "Upgrade clickmill."
            )


class GateError(ClickmillError):
    """The model missed a quality limit that the recipe sets."""


class JobError(ClickmillError):
    """A launched job failed for good, after any restarts that it was allowed."""


class DamagedError(ClickmillError):
    """Stored data is incomplete or does not match its checksum."""

    def __init__(self, message: str, location: str | None = None) -> None:
        super().__init__(message)
        #: The file, where one is to blame. A run makes a file of the stage store again.
        self.location = location

    @classmethod
    def at(cls, location: str, reason: object = "it does not match its checksum") -> "DamagedError":
        return cls(f"{location} is damaged: {reason}.", location)

    @classmethod
    def missing(cls, location: str) -> "DamagedError":
        return cls(f"{location} is missing.", location)


class Exhausted(ClickmillError):
    """The disk or the memory has run out, or the disk is read-only."""


class DivergedError(ClickmillError):
    """Training produced numbers that are not finite. Its argument is the symptom."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}: training has diverged, and this state was not saved. "
            "Lower train.table_lr or train.dense_lr."
        )


class NothingNew(ClickmillError):
    """A warm start has no rows to learn from. The flow ends well, with nothing done."""


class Preempted(Exception):
    """The job saved a checkpoint and stopped, because it was told to."""

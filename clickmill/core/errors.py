"""The errors whose message says everything, so that they are shown without a traceback."""


class ClickmillError(Exception):
    """A failure that a retry will not fix. Exit status 1."""


class UserError(ClickmillError, ValueError):
    """The user's input is wrong. The message names cause, place and fix. Exit status 2."""


class LaterFormat(UserError):
    """Stored data is in a format that is newer than this release can read."""

    @classmethod
    def refuse(cls, what: str, version: int, newest: int) -> None:
        """Raise if ``version`` is later than ``newest``, the last one that can be read."""
        if version > newest:
            raise cls(
                f"{what} has format version {version}, and this release reads up to {newest}. "
                "Upgrade clickmill."
            )


class GateError(ClickmillError):
    """The model missed a quality limit that the recipe sets."""


class JobError(ClickmillError):
    """A launched job has failed, and has no restarts left."""


class DamagedError(ClickmillError):
    """Stored data is incomplete or does not match its checksum."""

    def __init__(self, message: str, location: str | None = None) -> None:
        super().__init__(message)
        #: The damaged file, if known. If it is in the stage store, the run rebuilds it.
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
    """Training produced NaN or infinite values. The argument describes the symptom."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}: training has diverged, and this state was not saved. "
            "Lower train.table_lr or train.dense_lr."
        )


class NothingNew(ClickmillError):
    """A warm start has no new rows to learn from. The flow succeeds, with nothing done."""


class Preempted(Exception):
    """The job received SIGTERM, saved a checkpoint and stopped."""

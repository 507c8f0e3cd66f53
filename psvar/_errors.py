"""The errors that psvar raises."""

from typing import TypeVar

# EX_TEMPFAIL: the job has saved its state, and is to be started again later.
PREEMPTED_STATUS = 75


class Error(RuntimeError):
    """The base of all psvar errors. Raised as it is when another worker has failed."""

    __module__ = "psvar"
    _echo = False
    _is_callers_own = False


class UsageError(Error):
    """A mistake in a call. No value has changed, and the job goes on."""

    __module__ = "psvar"


class MismatchError(Error):
    """Workers disagree: on a variable, on the options of `init`, or on a collective call."""

    __module__ = "psvar"


class DeadlockError(Error):
    """Workers wait for each other, or for one that has left."""

    __module__ = "psvar"


class StallError(Error):
    """The ranks that are waited for have made no progress for `timeout` seconds."""

    __module__ = "psvar"


class LaunchError(Error):
    """The launcher, the MPI library and psvar do not fit together."""

    __module__ = "psvar"


class CheckpointError(Error):
    """A checkpoint cannot be written, is damaged, or does not fit the job. The job goes on."""

    __module__ = "psvar"


Raised = TypeVar("Raised", bound=Error)


def echo_if(is_echo: bool, error: Raised) -> Raised:
    """Marks an error that another rank raises too, and is the one to show."""
    error._echo = is_echo
    return error


def callers_own(error: Raised) -> Raised:
    """Marks an error after which the job goes on, although a call was under way."""
    error._is_callers_own = True
    return error


class Preempted(SystemExit):
    """Ends a worker's program in good order, after the save that a signal has asked for."""

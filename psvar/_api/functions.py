"""The calls that begin and end a job. All others are methods of `current`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from psvar._api.job import Job
from psvar._api.lifecycle import Lifecycle
from psvar._errors import UsageError
from psvar._runtime.options import UNSET, Unset

if TYPE_CHECKING:
    from mpi4py import MPI

Result = TypeVar("Result")

_current = Lifecycle()
current, live_job = _current.front, _current.live_job


def init(
    mode: str | Unset = UNSET,
    *,
    staleness: int | Unset | None = UNSET,
    servers: int | Literal["per-node"] | Unset | None = UNSET,
    observers: int | Unset = UNSET,
    min_workers: int | Unset | None = UNSET,
    warn_after: float | Unset | None = UNSET,
    timeout: float | Unset | None = UNSET,
    host_timeout: float | Unset | None = UNSET,
    check_finite: bool = False,
    comm: "MPI.Intracomm | None" = None,
) -> Job:
    """Joins the job, and returns it as a context manager that shuts down.

    The first eight options can also be set by variables: PSVAR_MODE and so on. An argument wins.

    Args:
        mode: "sync" (BSP, the default), "stale" (SSP) or "async".
        staleness: In mode "stale", how many steps a worker may run ahead of the slowest.
        servers: With None, the default, every rank works and holds shards. With a count or
            "per-node", that many ranks only serve: on them this call serves until the job ends,
            and then exits with status 0.
        observers: How many of the last ranks only read and publish, as evaluators or actors do.
        min_workers: Lets the job go on when workers die, while so many remain. It needs dedicated
            servers, and Open MPI 5.
        warn_after: Seconds until a wait is reported. The default is 30.
        timeout: Seconds without progress until StallError. The default is 1800, and None is never.
        host_timeout: Seconds until a host that is down or cut off ends the job. The default is
            None, or 8 under `psvar run --max-restarts` or `--elastic`.
        check_finite: Whether pushing a NaN or an infinity raises UsageError.
        comm: An mpi4py communicator, to limit the job to its ranks.

    >>> with psvar.init("stale", staleness=2):
    ...     psvar.stats()["mode"]
    'stale'
    """
    job = _current.join(dict(locals()), servers_exit=True)
    if job is None:
        raise SystemExit(0)
    return job


def run(main: Callable[[], Result], **options: Any) -> Result | None:
    """Calls `init(**options)`, `main()` and `shutdown()`, and returns what `main` does.

    A dedicated server skips `main` and returns None, so it can take part in a further job.

    >>> psvar.run(psvar.num_workers, mode="async")
    1
    """
    defaults = {"mode": UNSET, **(init.__kwdefaults__ or {})}
    if not callable(main):
        raise UsageError(f"main={main!r} cannot be called. Pass the function, not its result.")
    if unknown := options.keys() - defaults.keys():
        raise UsageError(f"{min(unknown)} is not an option. Use one of {', '.join(defaults)}.")
    job = _current.join(defaults | options, servers_exit=False)
    if job is None:
        return None
    with job:
        return main()


def shutdown() -> None:
    """Ends a step that holds pushes, and leaves. Serves shards until all workers have left.

    Runs by itself at a normal exit. With no job, it does nothing.

    >>> psvar.shutdown()
    """
    _current.shutdown()

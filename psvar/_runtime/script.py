"""How `psvar run` starts each rank: `python script.py train.py args…`, or `… -m module args…`.

It runs the program as Python would, but any failure ends the job: one before `psvar.init`, and a
bare `raise SystemExit(3)`, which no hook can see.

This file is run by its path, and imports psvar only after a failure. So a program can still set
OMP_NUM_THREADS before numpy is loaded.
"""

import sys

_LOADED_BY_PYTHON = set(sys.modules)
HAS_SAFE_PATH = bool(sys.flags.isolated or getattr(sys.flags, "safe_path", False))
if __name__ == "__main__" and not HAS_SAFE_PATH:
    del sys.path[0]  # this file's neighbours must not hide the standard library

# ruff: noqa: E402
import builtins
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import runpy
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
TORCH = "--torch"  # before the program's name
_own_main = sys.modules["__main__"]  # kept alive while the program's takes its place
_rank_pid = os.getpid()  # a forked child fails on its own


def run(words: list[str], *, as_torchrun: bool = False) -> None:
    """`words` are what would follow `python`. `sys.path` must have no entry for a script yet."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Under a launcher this is a pipe, and a job would print nothing for minutes. Whole
        # lines also keep the ranks' output apart.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    sys.orig_argv = [sys.orig_argv[0], *words]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    start = _prepare_module(words[1], words[2:]) if words[0] == "-m" else _prepare_script(words)
    _keep_psvar_importable()
    try:
        if as_torchrun:
            importlib.import_module("psvar.torch._distributed").stand_in_for_torchrun()
        start()
    except BaseException as error:
        failure = error
    else:
        return
    _fail(failure)  # outside the handler, so that a hook sees no exception in progress


def _prepare_module(name: str, arguments: list[str]) -> Callable[[], object]:
    sys.argv = ["-m", *arguments]
    if not HAS_SAFE_PATH:
        sys.path.insert(0, os.getcwd())
    # What Python itself calls. The public `run_module` takes `__main__` away as it returns.
    return lambda: vars(runpy)["_run_module_as_main"](name)


def _prepare_script(words: list[str]) -> Callable[[], object]:
    sys.argv = list(words)
    path = os.getcwd() if words[0] == "." else os.path.join(os.getcwd(), words[0])
    if pkgutil.get_importer(path):  # a folder or a zip file
        sys.path.insert(0, path)
        return lambda: vars(runpy)["_run_module_as_main"]("__main__", False)
    if not HAS_SAFE_PATH:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    return lambda: _execute_file(path)


def _execute_file(path: str) -> None:
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None)
    if path.endswith(".pyc"):
        namespace["__loader__"] = importlib.machinery.SourcelessFileLoader("__main__", path)
        code = namespace["__loader__"].get_code("__main__")
    else:
        namespace["__loader__"] = importlib.machinery.SourceFileLoader("__main__", path)
        code = compile(namespace["__loader__"].get_data(path), path, "exec", dont_inherit=True)
    exec(code, namespace)


def _keep_psvar_importable() -> None:
    """For `python -m psvar run` in a clone that is not installed."""
    found = importlib.util.find_spec("psvar")
    if found is None or found.origin is None:
        sys.path.append(os.path.dirname(_PACKAGE))


def _fail(error: BaseException) -> NoReturn:
    if isinstance(error, SystemExit) and error.code in (None, 0):
        if "psvar" in sys.modules and _skips_the_rest(error):
            # It has chosen to stop before `init`, so it has not run without the other ranks.
            importlib.import_module("psvar._transport.notices").send_joined()
        raise error
    watched = _arm_abort()
    if isinstance(error, SystemExit):
        raise watched(error)
    if isinstance(error, ValueError) and "variable RANK expected" in str(error):  # torch's
        error.args = (f"{error}. Start a script for torchrun with `psvar run {TORCH}`.",)
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, trace
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    raise watched(SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1))


def _skips_the_rest(error: SystemExit) -> bool:
    """True for `if done: sys.exit()`, and false for a closing `sys.exit(main())`."""
    trace, last = error.__traceback__, None
    while trace:
        last = trace if trace.tb_frame.f_globals is vars(sys.modules["__main__"]) else last
        trace = trace.tb_next
    return last is not None and any(
        start > last.tb_lasti and (line or 0) > last.tb_lineno
        for start, _, line in last.tb_frame.f_code.co_lines()
    )


def _arm_abort() -> Callable[[SystemExit], SystemExit]:
    """Returns what turns an exit into one that ends the other ranks too."""
    try:
        from psvar._errors import Preempted
        from psvar._runtime import exits
        from psvar._transport import launcher
    except Exception:  # This may be the program's own failure, which is the one to show.
        return lambda error: error
    launch = launcher.detect(os.environ)
    if launch and launch.size != 1 and os.getpid() == _rank_pid and not exits.is_guarded():
        exits.guard(launch.rank)
    return lambda error: error if isinstance(error, Preempted) else exits.watched(error)


def _load_alone(folder: str, name: str) -> ModuleType:
    """A module of psvar's, without the package around it."""
    path = os.path.join(_PACKAGE, folder, f"{name}.py")
    module = ModuleType(name)
    importlib.machinery.SourceFileLoader(name, path).exec_module(module)
    return module


if __name__ == "__main__":
    if _launch := (_launcher := _load_alone("_transport", "launcher")).detect(os.environ):
        # Now, as the program may start MPI itself, by importing mpi4py.
        os.environ.update(_launcher.settings_for_one_host(os.environ))
        # Its fast reductions hold the GIL in a communicator's first, and so stop psvar's thread.
        # All ranks must agree on this, which is certain only here.
        os.environ.setdefault("MPI4PY_RC_FAST_REDUCE", "0")
        _notices = _load_alone("_transport", "notices")
        _load_alone("_runtime", "supervised").attach(_notices, _launch.rank)
    if __spec__ is None:  # so that the program's own modules win over these, as under Python
        for _name in sys.modules.keys() - _LOADED_BY_PYTHON:
            del sys.modules[_name]
    _as_torchrun = sys.argv[1] == TORCH
    run(sys.argv[1 + _as_torchrun :], as_torchrun=_as_torchrun)

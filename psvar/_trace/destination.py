"""The files that a trace, and the summary of a job that has not ended well, are written to."""

import os

# Set by `psvar run`, so that the file appears on the machine where the user asked for it.
HOST_VARIABLE = "_PSVAR_TRACE_HOST"
# A file that `psvar run` prints at the end. Open MPI's launcher drops all output after SIGTERM.
REPORT_VARIABLE = "_PSVAR_REPORT_FILE"


def problem_with(path: str) -> str | None:
    real = os.path.realpath(path)
    folder = os.path.dirname(real)
    # This also keeps a script safe when the file's name was forgotten on the command line.
    if not path.lower().endswith(".json"):
        return "the name must end in .json"
    if not os.path.isdir(folder):
        return f"there is no folder {folder}"
    if os.path.exists(real) and not os.path.isfile(real):
        return "it exists, and is no regular file"
    if not os.access(folder, os.W_OK):
        return f"you may not write to {folder}"
    return None


def leave_for_command(text: str) -> bool:
    """False if there is no `psvar run` on this machine."""
    try:
        descriptor = os.open(os.environ.get(REPORT_VARIABLE, ""), os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "w") as file:
            file.write(text)
    except OSError:
        return False
    return True

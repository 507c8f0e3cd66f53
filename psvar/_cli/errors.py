"""The errors that the command shows as a message, with no traceback."""


class CommandError(Exception):
    """Something that the user must put right before the command can go on."""


class JobError(Exception):
    """A job has run in a way that no restart would mend."""

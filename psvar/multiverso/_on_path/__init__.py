"""Goes on `sys.path`, which is all that a spawned child of the script inherits."""

"""What `import multiverso` finds in a spawned child. It replaces itself with `psvar.multiverso`."""

from psvar.multiverso import _alias

_alias.install()

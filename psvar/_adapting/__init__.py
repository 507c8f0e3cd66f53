"""All that an adapter may use beyond the public calls. See docs/internals/development.md."""

# mypy: implicit-reexport
# ruff: noqa: F401
from psvar._api.arguments import fitting
from psvar._api.arguments import name as checked_name
from psvar._api.functions import current, live_job
from psvar._api.tables import batches
from psvar._api.values.leaves import dtype_name, like, read, start_copies, weakly_typed
from psvar._api.values.structure import Rebuild, flatten, imported_jax, is_jax_array
from psvar._api.variables.variable import SharedVariable
from psvar._data.dtypes import SUPPORTED, Array, dtype_named
from psvar._errors import UsageError
from psvar._protocol import wording
from psvar._runtime import script
from psvar._runtime.options import is_integer

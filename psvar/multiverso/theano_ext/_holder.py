"""What `mv_shared` returns where PyTensor is not installed."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Holder:
    """Holds an array. As in Theano, it copies on the way in and out, unless told to `borrow`."""

    def __init__(
        self,
        value: ArrayLike,
        name: str | None = None,
        strict: bool = False,
        allow_downcast: bool | None = None,
        *,
        borrow: bool = False,
        **graph_options: Any,
    ) -> None:
        self.name = name
        self._value = np.asarray(value) if borrow else np.array(value)

    def get_value(self, borrow: bool = False) -> NDArray[Any]:
        return self._value if borrow else self._value.copy()

    def set_value(self, new_value: ArrayLike, borrow: bool = False) -> None:
        convert = np.asarray if borrow else np.array
        self._value = convert(new_value, self._value.dtype)

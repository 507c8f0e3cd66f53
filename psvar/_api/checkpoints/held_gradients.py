"""The gradients that a torch optimizer has yet to step on, as in a loop that accumulates them."""

import weakref
from collections.abc import Iterator
from typing import Any


def is_optimizer(item: Any) -> bool:
    return hasattr(item, "param_groups") and hasattr(item, "register_step_post_hook")


class HeldGradients:
    """Those of its last step are not saved, as the loop clears them before it needs any."""

    def __init__(self, optimizer: Any) -> None:
        def note_step(stepped: Any, *_: object) -> None:
            spent.update({n: (weakref.ref(g), g._version) for n, g in _gradients(stepped).items()})

        spent: dict[int, tuple[weakref.ref[Any], int]] = {}  # each with its version then
        self._optimizer, self._spent = optimizer, spent
        weakref.finalize(self, optimizer.register_step_post_hook(note_step).remove)

    def capture(self) -> dict[int, Any]:
        """By the parameter's place in the optimizer. None stands for zeros."""
        held = {}
        for place, gradient in _gradients(self._optimizer).items():
            spent = self._spent.get(place)
            if not (spent and spent[1] == gradient._version and spent[0]() is gradient):
                held[place] = gradient if gradient.is_sparse or gradient.any() else None
        return held

    def restore(self, held: dict[int, Any]) -> None:
        for place, parameter in enumerate(_parameters(self._optimizer)):
            if (gradient := held.get(place)) is not None and gradient.is_sparse:
                parameter.grad = gradient.to(parameter.device)
            elif place in held:
                parameter.grad = parameter.detach().clone().zero_()  # in the parameter's layout
                if gradient is not None:
                    parameter.grad.copy_(gradient)


def _parameters(optimizer: Any) -> Iterator[Any]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _gradients(optimizer: Any) -> dict[int, Any]:
    # The gradients of a table's rows hang on an empty parameter, and are saved with the table.
    found = enumerate(each.grad if each.numel() else None for each in _parameters(optimizer))
    return {place: gradient for place, gradient in found if gradient is not None}

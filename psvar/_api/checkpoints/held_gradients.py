"""The gradients that a torch optimizer has yet to step on, as in a loop that accumulates them."""

import weakref
from collections.abc import Iterator
from typing import Any


def is_optimizer(item: Any) -> bool:
    return hasattr(item, "param_groups") and hasattr(item, "register_step_post_hook")


class HeldGradients:
    """Those of its last step are not saved, as the loop clears them before it needs any."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._spent: dict[int, tuple[weakref.ref[Any], int]] = {}  # each with its version then
        own = weakref.ref(self)
        hook = optimizer.register_step_post_hook(lambda *_: _note_step(own()))
        weakref.finalize(self, hook.remove)

    def capture(self) -> dict[int, Any]:
        """By the parameter's place in the optimizer. None stands for zeros."""
        held = {}
        for place, gradient in self._gradients():
            spent = self._spent.get(place)
            if not (spent and spent[1] == gradient._version and spent[0]() is gradient):
                held[place] = gradient if gradient.is_sparse or gradient.any() else None
        return held

    def restore(self, held: dict[int, Any]) -> None:
        for place, parameter in enumerate(self._parameters()):
            if (gradient := held.get(place)) is not None and gradient.is_sparse:
                parameter.grad = gradient.to(parameter.device)
            elif place in held:
                parameter.grad = parameter.detach().clone().zero_()  # in the parameter's layout
                if gradient is not None:
                    parameter.grad.copy_(gradient)

    def note_step(self) -> None:
        self._spent = {
            place: (weakref.ref(each), each._version) for place, each in self._gradients()
        }

    def _parameters(self) -> Iterator[Any]:
        return (each for group in self._optimizer.param_groups for each in group["params"])

    def _gradients(self) -> Iterator[tuple[int, Any]]:
        # The gradients of a table's rows hang on an empty parameter, and are saved with the table.
        found = enumerate(each.grad if each.numel() else None for each in self._parameters())
        return ((place, gradient) for place, gradient in found if gradient is not None)


def _note_step(held: HeldGradients | None) -> None:
    if held:
        held.note_step()

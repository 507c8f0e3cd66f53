"""An embedding whose rows live on the servers."""

import torch

from psvar.torch._bags import Lookup, equal_offsets
from psvar.torch._lookups import look_up, not_compiled
from psvar.torch._table_module import TableModule


class Embedding(TableModule):
    """Like `nn.Embedding`, over a table: forward pulls the rows, and the servers update them.

    In `eval()` and without gradients, it makes no rows.

    Args:
        num_embeddings: The number of rows, or None for any 64-bit ids.
        embedding_dim: The width of a row.
        name: That of the table, which is the attribute `table`.
        optimizer: One of `psvar.optim`, which runs on the servers. With None the rows never change.
        init: The starting rows, as for `psvar.table`, or a tensor.
        reduce: "mean" to average the workers' gradients, or "sum" to add them.
        padding_idx: An id that gives zeros, and gets no gradient.
        update: When the gradients leave. "optimizer": at the step of a torch optimizer that has
            this module's parameters, or at `psvar.sync()` or `psvar.step()`. "step": only at
            those two. "backward": at once, out of reach of clipping and `zero_grad`.
        persistent: Whether `state_dict()` has the rows. Pass False for a table that fits no worker,
            and save it with `psvar.save`.
        dtype: That of the table and of the output.
        device: That of the output.
        options: Further ones of `psvar.table`, such as `max_rows`. Of `nn.Embedding`'s, `sparse`
            and `norm_type` change nothing, and `max_norm` and `scale_grad_by_freq` are refused.

    >>> words = psvar.torch.Embedding(None, 2, "words", optimizer=psvar.optim.SGD(0.5), init=0)
    >>> words(torch.tensor([7])).sum().backward()
    >>> psvar.step()
    >>> words.table.pull([7])
    array([[-0.5, -0.5]], dtype=float32)
    """

    __module__ = "psvar.torch"

    @not_compiled
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return look_up([self._lookup(input)])[0]

    def _lookup(self, input: torch.Tensor) -> Lookup:
        ids, shape = self._ids(input), (*input.shape, self.embedding_dim)
        offsets = equal_offsets(ids.numel(), 1, ids.device)
        finish = None if ids.ndim == 1 else lambda rows: rows.view(shape)
        return Lookup(self, ids.reshape(-1), offsets, self._zero_row, finish=finish)

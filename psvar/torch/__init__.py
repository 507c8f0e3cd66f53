"""PyTorch models, optimizers and embeddings on psvar.

>>> import torch, psvar.torch
>>> with psvar.init():
...     model = torch.nn.Linear(3, 1)
...     shared = psvar.torch.share(model)
...     psvar.sync()  # after each optimizer.step()
"""

from psvar.torch._distributed import init_process_group
from psvar.torch._embedding import Embedding
from psvar.torch._embedding_bag import EmbeddingBag
from psvar.torch._embedding_collection import EmbeddingCollection
from psvar.torch._gradients import average_gradients
from psvar.torch._local_sgd import LocalSGD
from psvar.torch._memory import device
from psvar.torch._module import SharedModule, share
from psvar.torch._sharding import shard, unshard

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "LocalSGD",
    "SharedModule",
    "average_gradients",
    "device",
    "init_process_group",
    "shard",
    "share",
    "unshard",
]

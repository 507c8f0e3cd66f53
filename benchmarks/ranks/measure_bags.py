"""The ranks' side of the cases of bags: a recommender's step beside FBGEMM's and TorchRec's.

A contender takes the ids of all features, as (features, ids), and returns their bags side by side.
The peers update their rows in the backward pass.
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from table_cases import FEATURES, WIDTH, TableCase

import psvar.torch
from ranks.measure_tables import compared
from ranks.row_traffic import ZIPF_EXPONENT
from ranks.timing import WORLD, Result, in_turns, slowest, warm_up_rounds
from ranks.torch_groups import joined

BAGS, BAG_SIZE = 512, 4
IDS = BAGS * BAG_SIZE  # of a feature
RATE, START, EPS = 0.1, 0.01, 1e-10
NAMES = [f"feature{number}" for number in range(FEATURES)]

Contender = tuple[Callable[[torch.Tensor], torch.Tensor], Callable[[], object]]  # and its step


def on_psvar(case: TableCase, rows: int | None) -> Contender:
    rule = (psvar.optim.Adagrad if case.adagrad else psvar.optim.RowAdagrad)(RATE, eps=EPS)
    options = {"optimizer": rule, "mode": "sum", "init": START}
    features = psvar.torch.EmbeddingCollection(
        {name: psvar.torch.EmbeddingBag(rows, WIDTH, f"{name} {rows}", **options) for name in NAMES}
    )
    offsets = torch.arange(BAGS) * BAG_SIZE

    def forward(ids: torch.Tensor) -> torch.Tensor:
        given = {name: (own, offsets) for name, own in zip(NAMES, ids, strict=True)}
        return torch.cat(list(features(given).values()), dim=1)

    return forward, torch.optim.SGD(features.parameters()).step  # which sends their gradients


def on_fbgemm(case: TableCase) -> Contender:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(case.rows, WIDTH, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)] * FEATURES,
        optimizer=EmbOptimType["EXACT_ADAGRAD" if case.adagrad else "EXACT_ROWWISE_ADAGRAD"],
        learning_rate=RATE,
        eps=EPS,
    )
    module.init_embedding_weights_uniform(START, START)
    offsets = torch.arange(FEATURES * BAGS + 1) * BAG_SIZE
    return lambda ids: module(ids.view(-1), offsets), lambda: None


def on_torchrec(case: TableCase) -> Contender:
    """Its planner places the tables."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    sizes = {"num_embeddings": case.rows, "embedding_dim": WIDTH}
    start = {"weight_init_min": START, "weight_init_max": START}
    tables = [
        torchrec.EmbeddingBagConfig(name=n, feature_names=[n], **sizes, **start) for n in NAMES
    ]
    collection = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    rule = torch.optim.Adagrad if case.adagrad else RowWiseAdagrad
    _apply_optimizer_in_backward(rule, collection.parameters(), {"lr": RATE, "eps": EPS})
    module = torchrec.distributed.DistributedModelParallel(collection, device=torch.device("cpu"))
    lengths = torch.full((FEATURES * BAGS,), BAG_SIZE)

    def forward(ids: torch.Tensor) -> torch.Tensor:
        features = torchrec.KeyedJaggedTensor(NAMES, ids.view(-1), lengths=lengths)
        return module(features).wait().values()

    return forward, lambda: None


def time_in_turns(
    case: TableCase, turns: int, contenders: dict[str, Contender]
) -> dict[str, list[float]]:
    """All get the same batches, and must end with the same rows."""
    torch.manual_seed(WORLD.rank)
    gradient = torch.randn(BAGS, WIDTH).repeat(1, FEATURES)
    warm_up = warm_up_rounds(case.rounds)
    rngs = {name: np.random.default_rng(WORLD.rank) for name in contenders}
    sums = {}

    def time_one_turn(name: str) -> float:
        forward, step = contenders[name]
        drawn = rngs[name].zipf(ZIPF_EXPONENT, (warm_up + case.rounds, FEATURES, IDS))
        batches = torch.from_numpy(drawn * 2654435761 % case.rows)
        for number, ids in enumerate(batches):
            if number == warm_up:
                start = time.perf_counter()
            (pooled := forward(ids)).backward(gradient)
            step()
        psvar.barrier()  # The last update belongs to this turn.
        seconds = (time.perf_counter() - start) / case.rounds
        # TorchRec has the features in an order of its own.
        sums[name] = pooled.detach().view(BAGS, FEATURES, WIDTH).sum(1)
        return slowest(seconds)

    seconds = in_turns(contenders, turns, time_one_turn)
    # Adagrad's first step on an element has the sign of a sum that may be all rounding.
    if (~torch.isclose(*sums.values(), rtol=1e-3, atol=1e-2)).float().mean() > 1e-3:
        raise AssertionError(f"{case.name}: the contenders' rows differ")
    return seconds


def bags(case: TableCase, turns: int) -> Result:
    peer, make = ("FBGEMM", on_fbgemm) if WORLD.size == 1 else ("TorchRec", on_torchrec)
    interface = "lo" if case.layout.hosts == 1 else "eth0"
    with joined("DDP on gloo", True, interface):
        contenders = {"psvar": on_psvar(case, case.rows), peer: make(case)}
        return compared(time_in_turns(case, turns, contenders), peer, "psvar")


def open_bags(case: TableCase, turns: int) -> Result:
    """The open tables have all their rows, as in an epoch after the first."""
    with psvar.init():
        contenders = {"open": on_psvar(case, None), "fixed": on_psvar(case, case.rows)}
        for ids in torch.randperm(case.rows + -case.rows % IDS).split(IDS):
            contenders["open"][0]((ids % case.rows).expand(FEATURES, IDS))
        return compared(time_in_turns(case, turns, contenders), "open", "fixed")

import pytest

import psvar


@pytest.fixture
def job(_no_settings_from_the_shell):
    """Of one worker, with torch seeded and on one thread."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    with psvar.init() as started:
        yield started

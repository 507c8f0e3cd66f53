import os

import pytest

pytest.register_assert_rewrite("launching")


def pytest_ignore_collect(collection_path, config):
    """Leaves tests/in_job to the job that test_in_job.py starts."""
    if collection_path.name == "in_job" and not config.getoption("--with-mpi", False):
        return True
    return None


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith("PSVAR_"):
            monkeypatch.delenv(name)

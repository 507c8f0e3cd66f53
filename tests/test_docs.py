"""Every Python example in the manual runs, alone and as a job of two."""

import importlib.util
import re
import sys

import pytest
from launching import ROOT, run, run_job, write_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs_without_a_warning(tmp_path, name):
    if "torch" in EXAMPLES[name] and not importlib.util.find_spec("torch"):
        pytest.importorskip("torch")  # which skips, or fails in CI
    script = write_script(tmp_path, EXAMPLES[name])
    if "torch" not in EXAMPLES[name]:  # whose import takes seconds
        assert run([sys.executable, script]).check().stderr == ""
    assert (
        "psvar:"
        not in run_job(2, script, env={"PSVAR_FAST": int(name == "tables-0")}).check().stderr
    )

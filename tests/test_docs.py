"""Every Python example in the manual runs, as a job of two."""

import re

import pytest
from launching import ROOT, run_job, write_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs_without_a_warning(tmp_path, name):
    outcome = run_job(2, write_script(tmp_path, EXAMPLES[name]), cwd=tmp_path).check()
    assert "psvar:" not in outcome.stderr

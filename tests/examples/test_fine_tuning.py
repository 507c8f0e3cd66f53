"""The fine-tuning example, on a real pretrained model and real reviews."""

import importlib.util
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from launching import ROOT, run, run_in_cluster
from packages import need

pytestmark = pytest.mark.long
FOLDER = ROOT / "examples" / "fine_tuning"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(FOLDER.parent)
    patch.syspath_prepend(FOLDER)
    common, labelled_file = map(importlib.import_module, ["common", "labelled_file"])

DOWNLOAD = """
import sys, huggingface_hub
files = ["*.json", "*.txt", "model.safetensors"]
huggingface_hub.snapshot_download(
    "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files, local_dir=sys.argv[1]
)
"""
CLASSIFY = """
import sys, transformers
classify = transformers.pipeline("text-classification", sys.argv[1])
print(*(each["label"] for each in classify(["a moving , wonderful film", "silly and tedious"])))
"""


def test_it_learns_resumes_to_the_same_bits_and_its_folder_loads(tmp_path):
    need("torch", "transformers")
    gensim = Path(importlib.util.find_spec("gensim").origin).parent
    shutil.copy(gensim / "test" / "test_data" / "pang_lee_polarity.cor", tmp_path / "reviews.txt")
    # The test cluster has no way out.
    run([sys.executable, "-c", DOWNLOAD, tmp_path / "minilm"], limit=600).check()

    def fine_tune(name):
        launch = f"{shlex.quote(sys.executable)} -m psvar run --hostfile $HOSTFILE --npernode 1"
        options = "--model minilm --encoding cp1252 --checkpoints run --every 45"
        script = shlex.quote(str(FOLDER / "fine_tune.py"))
        command = f"{launch} {script} reviews.txt {options} --save {name}"
        env = {"CUDA_VISIBLE_DEVICES": ""}
        outcome = run_in_cluster(command, hosts=2, cwd=tmp_path, env=env, limit=600).check()
        assert outcome.stderr.count("psvar:") == 1  # which says where the loop starts
        assert float(re.search(r"accuracy ([\d.]+)% with 2 workers", outcome.stdout)[1]) >= 70
        return (tmp_path / name / "model.safetensors").read_bytes()

    unbroken = fine_tune("unbroken")
    shutil.rmtree(tmp_path / "run" / "step-000000050")
    is_alike = fine_tune("resumed") == unbroken
    assert is_alike
    labels = run([sys.executable, "-c", CLASSIFY, tmp_path / "resumed"], limit=300).check().stdout
    assert labels == "pos neg\n"


def test_a_file_is_read_as_it_is_saved_or_its_line_is_named(tmp_path):
    path = tmp_path / "texts.txt"
    path.write_bytes('__label__a  naïve, "yes"\r\n\r\n__label__b\tno \r\n'.encode("utf-8-sig"))
    assert labelled_file.read_labelled(path) == (["a", "b"], ['naïve, "yes"', "no"])
    for text, cause in [
        ("__label__a x\npos,y\n", "line 2: expected one label"),
        ("__label__a __label__b x\n", "line 1"),
        ("__label__a\n", "line 1"),
        ("__label__a x\n", "1 different label"),
    ]:
        path.write_text(text)
        with pytest.raises(common.InputError, match=cause):
            labelled_file.read_labelled(path)

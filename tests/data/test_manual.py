import json
import re
import shlex

import onnxruntime
from support import ROOT, python

from dreamer.runs.metrics import read_metrics


def test_the_page_from_logs_to_an_exported_policy_works_as_written(tmp_path):
    page = (ROOT / "docs/data.md").read_text().partition("## Settings")[0]
    name, code = re.search(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / name).write_text(code)
    outputs = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        words = shlex.split(line)[1:]
        result = python(*words, cwd=tmp_path, environment={"WANDB_MODE": "disabled"})
        assert result.returncode == 0, result.stderr
        outputs[" ".join(words[:2])] = result.stdout
    # Acting at random, the pole falls after about 22 steps.
    assert json.loads(outputs["-m dreamer.evaluate"].splitlines()[-1])["return_mean"] > 200
    assert len(list((tmp_path / "played").iterdir())) == 3
    session = onnxruntime.InferenceSession(tmp_path / "runs/logged/policy.onnx")
    assert session.get_inputs()[0].shape[1:] == [4]
    assert read_metrics(tmp_path / "runs/logged")[-1]["eval/frames"] >= 500

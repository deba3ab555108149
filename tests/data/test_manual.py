import json
import re
import shlex

import onnxruntime
from logs import save_lerobot, tanks
from support import ROOT, python

from dreamer.runs.metrics import read_metrics


def test_the_page_from_logs_to_an_exported_policy_works_as_written(tmp_path):
    page = (ROOT / "docs/data.md").read_text().partition("## Checking logs")[0]
    name, code = re.search(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / name).write_text(code)
    save_lerobot(tmp_path / "robot", tanks(steps=40), camera="video")
    outputs = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        words = shlex.split(line)[1:]
        result = python(*words, cwd=tmp_path, environment={"WANDB_MODE": "disabled"})
        assert result.returncode == 0, result.stderr
        outputs[" ".join(words[1:3])] = result.stdout
    assert "20 episodes" in outputs["dreamer.check data.path=plant.csv"]
    assert "6 episodes of 39 to 39 steps" in outputs["dreamer.check data.path=robot"]
    scores = outputs["dreamer.evaluate run_dir=runs/logged"].splitlines()[-1]
    # Acting at random, the pole falls after about 22 steps.
    assert json.loads(scores)["return_mean"] > 200
    assert len(list((tmp_path / "played").iterdir())) == 3
    session = onnxruntime.InferenceSession(tmp_path / "runs/logged/policy.onnx")
    assert session.get_inputs()[0].shape[1:] == [4]
    assert read_metrics(tmp_path / "runs/logged")[-1]["eval/frames"] >= 500
    inputs = onnxruntime.InferenceSession(tmp_path / "runs/robot/policy.onnx").get_inputs()
    assert {each.name: each.shape[1:] for each in inputs[:-1]} == {
        "observation.images.top": [32, 48, 3],
        "observation.state": [2],
    }

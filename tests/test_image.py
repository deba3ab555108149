import re
import runpy

import pytest
from support import ROOT

requirements = runpy.run_path(str(ROOT / "scripts/requirements.py"))["requirements"]


def names(extras):
    return {re.match(r"[\w-]+", line)[0] for line in requirements(extras)}


def test_the_image_has_every_feature_by_default_and_extras_narrows_it():
    default = re.search(r"^ARG EXTRAS=(.*)", (ROOT / "Dockerfile").read_text(), re.M)[1]
    assert {"ale-py", "tensorboard", "ray", "hydra-joblib-launcher", "onnx"} <= names(default)
    assert any(each.startswith("gymnasium[mujoco]") for each in requirements(default))
    assert not {"dreamer", "metaworld"} & names(default)  # A stranger's name; another MuJoCo.
    assert names("ray, atari") - names("") == {"ray", "ale-py"}
    with pytest.raises(SystemExit, match="cannot hold 'attari'"):
        requirements("ray,attari")


def test_what_the_dockerfile_copies_is_not_ignored():
    copied = re.findall(r"^COPY (\S+)", (ROOT / "Dockerfile").read_text(), re.M)
    assert {f"!{name}" for name in copied} <= set((ROOT / ".dockerignore").read_text().split())

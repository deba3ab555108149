"""State and pictures together, several cameras, and sizes other than 64 by 64."""

import pytest
from support import TESTS, python, require_gl, small_config, toy

from dreamer.envs.opening import make_environment
from dreamer.errors import DreamerError


def test_state_and_two_cameras_are_dm_controls_own_and_resume_report_and_export(tmp_path):
    require_gl()
    result = python(TESTS / "camera_checks.py", tmp_path / "run")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.image_size=84"], "multiples of 16"),
        (["env.image_size=[64,64,3]"], r"\[height,width\]"),
        (["env.image_size=32", "recipe=v1"], "only env.image_size=64"),
        (["model.image.edges=true"], "no longer a setting.*sketch"),
        (["env.camera=[0,0]"], "each camera once"),
        ([*toy("Counter"), "env.obs=both"], "Dict observation"),
    ],
)
def test_what_cannot_be_seen_is_refused(overrides, message):
    with pytest.raises(DreamerError, match=message):
        make_environment(small_config(*overrides).env, 0)

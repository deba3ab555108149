import json

import numpy as np
import pytest
from support import command, require_gl, small_config, train_here

from dreamer.envs.opening import make_environment
from dreamer.errors import DreamerError

SHORT = ("collector=inline", "collector.envs=1", "eval.episodes=1", "eval.max_steps=5")


@pytest.mark.parametrize(
    ("preset", "module", "repeat", "loss"),
    [
        ("atari", "ale_py", 4, "image"),
        ("minatar", "minatar", 1, "vector"),
        ("crafter", "crafter", 1, "image"),
    ],
)
def test_a_preset_trains(preset, module, repeat, loss, tmp_path):
    pytest.importorskip(module)
    steps = ("prefill.steps=16", f"frames={32 * repeat}", "log.every_frames=1")
    rows = train_here(tmp_path, f"env={preset}", *SHORT, *steps)
    assert rows[-1]["frames"] == rows[-1]["steps"] * repeat
    assert rows[-1]["eval/length"] == 5
    assert rows[-2][f"loss/{loss}"] > 0


def test_atari_follows_the_100k_protocol():
    ale = pytest.importorskip("ale_py.env")
    config = small_config("env=atari", "env.task=Boxing", "env.kwargs.idle_frames=0").env
    ours, bare = (
        make_environment(config, 0),
        ale.AtariEnv("boxing", frameskip=1, repeat_action_probability=0),
    )
    ours.reset(), bare.reset(seed=0)
    for action in np.random.default_rng(0).integers(18, size=20):
        frames = [bare.step(action)[0] for _ in range(4)]
        assert (ours.step(action).observation == np.maximum(*frames[2:])).all()
    with pytest.raises(DreamerError, match="Did you mean 'breakout'"):
        make_environment(small_config("env=atari", "env.task=brekout").env, 0)


def test_a_mujoco_task_of_gymnasium_is_filmed_without_a_display(tmp_path):
    pytest.importorskip("imageio")
    require_gl()
    train_here(tmp_path, "env=gym", "env.id=Hopper-v5", *SHORT, "frames=8", "env.instances=many")
    result = command("evaluate", f"run_dir={tmp_path}", "episodes=1", environment={"DISPLAY": ""})
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout.splitlines()[-1])["video"]

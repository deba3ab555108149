"""The phase of updates on logged rows."""

import pytest
from logs import PENDULUM, play, save
from support import train_here

from dreamer.learning.learner import Learner


@pytest.mark.usefixtures("probing_here")
def test_the_learning_rates_fall_on_the_logs_and_are_whole_again_online(tmp_path, monkeypatch):
    scales, update = [], Learner.update

    def watched(self, *arguments):
        (scale,) = {float(optimiser.lr_scale) for optimiser in self.optimisers.values()}
        scales.append(scale)
        return update(self, *arguments)

    monkeypatch.setattr(Learner, "update", watched)
    logs = save(tmp_path / "logs", [play("Pendulum-v1", 0, max_episode_steps=40)])
    settings = ("collector=inline", "compile=false", "data.updates=5", "frames=96")
    rows = train_here(tmp_path / "run", *PENDULUM, f"data.path={logs}", *settings)
    assert scales == pytest.approx([1, 1, 1, 2 / 3, 1 / 3, *[1] * (rows[-1]["steps"] // 16)])

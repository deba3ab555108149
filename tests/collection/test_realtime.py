import pytest
from support import assert_stored_rows_are_whole, awkward, small_config, train_here, wait_for

from dreamer.errors import DreamerError
from dreamer.learning.learner import Learner
from dreamer.training.snapshots import Snapshots


def test_a_device_goes_on_through_updates_saves_and_evaluations(tmp_path, monkeypatch):
    log, run_dir = tmp_path / "log", tmp_path / "run"

    def slowed(method):
        def once_the_device_is_far_ahead(*arguments, **options):
            ahead = log.read_text().count("command") + 40  # Two slots hold 16.
            wait_for(lambda: log.read_text().count("command") > ahead, seconds=30)
            return method(*arguments, **options)

        return once_the_device_is_far_ahead

    for owner, name in ((Learner, "update"), (Snapshots, "save")):
        monkeypatch.setattr(owner, name, slowed(getattr(owner, name)))
    rows = train_here(
        run_dir,
        *awkward("Hardware", log=log, delay=0.002),
        *("collector.realtime=true", "train_ratio=16", "eval.episodes=2"),
        "eval.every_frames=50",  # Before the first update, which the device may outrun to the end.
    )
    words = log.read_text().split()
    # The spaces are read without a command, and then there is one connection.
    assert [word for word in words if word != "command"] == ["open", "closing", "closed"] * 2
    assert words[:4] == ["open", "closing", "closed", "open"]
    first, *later = [row["eval/return"] for row in rows if "eval/return" in row]
    assert first == 55 and set(later) == {55}
    assert assert_stored_rows_are_whole(run_dir) > 400
    status = next(row for row in reversed(rows) if "learner/train_ratio" in row)
    assert status["learner/train_ratio"] == pytest.approx(16 * status["updates"] / status["steps"])
    assert 0 < status["updates"] <= 400 / 40  # It keeps up with the device before it updates.


def test_a_device_needs_one_worker_process():
    with pytest.raises(DreamerError, match="one device from one process"):
        small_config("collector.realtime=true", "collector=inline")

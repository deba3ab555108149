import numpy as np
import pytest
from PIL import Image
from support import command, toy, train_here

from dreamer.errors import DreamerError
from dreamer.runs.curves import find_runs, join_seeds, reference_curves, run_curves

SCORES = """method,obs,task,frames,mean,std,seeds
sac,state,walker-walk,4000,30,5,3
sac,state,walker-walk,2000,20,4,3
"""


def test_seeds_are_averaged_within_their_range_as_far_as_all_reach():
    curve = join_seeds(
        "", [np.array([[10, 1.0], [10, 3], [20, 4]]), np.array([[10, 6.0], [30, 10]])]
    )
    assert [values.tolist() for values in curve[1:]] == [[10, 20], [4, 6], [2, 4], [6, 8]]


def test_runs_group_by_everything_but_their_seed(tmp_path):
    for name, change in (("a", "seed=0"), ("b", "seed=1"), ("c", "train_ratio=0")):
        train_here(tmp_path / name, *toy("Counter"), "collector=inline", "frames=100", change)
    (curves,) = run_curves(find_runs([str(tmp_path)]), "seconds", "episode/return").values()
    assert [curve.label for curve in curves] == [
        "fast train_ratio=1.0 (2 seeds)",
        "fast train_ratio=0.0 (1 seed)",
    ]
    with pytest.raises(DreamerError, match="Did you mean 'episode/return'"):
        run_curves([tmp_path / "a"], "frames", "episode/retrun")


@pytest.mark.parametrize(
    "text", [SCORES, "\ufeff" + SCORES.replace(",", ";").replace("\n", "\r\n\r\n")]
)
def test_published_scores_are_read_in_order(text, tmp_path):
    (tmp_path / "scores.csv").write_bytes(text.encode())
    (curve,) = reference_curves(tmp_path / "scores.csv")["walker-walk", "state"]
    assert (curve.label, curve.x.tolist(), curve.low.tolist()) == ("sac", [2000, 4000], [16, 25])


def test_the_command_draws_a_run_over_the_published_scores_in_its_range(walker_run, tmp_path):
    (tmp_path / "scores.csv").write_text(SCORES + "later,state,walker-walk,100000,900,5,3\n")
    result = command(
        "plot", f"runs=[{walker_run[0]}]", "out=new/curve.png", "reference=scores.csv", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    colours = {colour[:3] for _, colour in Image.open(tmp_path / "new/curve.png").getcolors(10**6)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # Matplotlib's first two.
    assert (44, 160, 44) not in colours

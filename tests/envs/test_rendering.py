import imageio_ffmpeg
import pytest
from support import TESTS, assert_refused, command, latest, python, require_gl, train

from dreamer.envs import rendering


@pytest.mark.parametrize(
    ("users", "working", "chosen"),
    [
        (None, {"egl", "osmesa"}, "egl"),
        (None, {"osmesa"}, "osmesa"),
        ("osmesa", {"egl", "osmesa"}, "osmesa"),
        ("egl", {"osmesa"}, None),
        (None, set(), None),
    ],
)
def test_egl_comes_before_osmesa_and_the_user_before_both(users, working, chosen, monkeypatch):
    monkeypatch.setattr(
        rendering, "_probe", lambda backend: "a card" if backend in working else None
    )
    monkeypatch.setattr("os.environ", {"MUJOCO_GL": users} if users else {})
    monkeypatch.setattr("sys.platform", "linux")
    if chosen:
        assert rendering.find_renderer() == (chosen, "a card")
    else:
        with pytest.raises(rendering.NoRenderer, match="libosmesa6"):
            rendering.find_renderer()


def test_importing_sets_no_mujoco_variable():
    result = python(
        "-c",
        "import os, dreamer.training.launch, dreamer.envs.dmc; "
        "print([k for k in os.environ if 'MUJOCO' in k])",
    )
    assert result.stdout.strip() == "[]"


def test_without_gl_a_pixel_run_stops_at_once(tmp_path):
    result = train(tmp_path / "run", "env.obs=pixels", environment={"MUJOCO_GL": "disable"})
    assert_refused(result, "apt-get install libosmesa6")
    assert not (tmp_path / "run").exists()


def test_a_pixel_run_names_its_renderer_and_films_dream_and_policy(tmp_path):
    require_gl()
    result = train(
        tmp_path,
        "env=cartpole",
        "env.obs=pixels",
        "log.report_every_frames=1000",
        "eval.max_steps=12",
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "renderer    " in result.stdout
    assert latest(tmp_path, "loss/image") > 0
    assert command("evaluate", f"run_dir={tmp_path}", "episodes=1", "video=true").returncode == 0
    for pattern, size, count in (("open_loop*", (512, 384), 30), ("evaluation*", (256, 256), 12)):
        (video,) = tmp_path.glob(f"videos/{pattern}.mp4")
        details, *frames = imageio_ffmpeg.read_frames(str(video))
        assert (details["size"], len(frames)) == (size, count)
        assert frames[0] != frames[-1]


def test_pictures_are_right_beside_other_instances_and_under_wrappers():
    require_gl()
    result = python(TESTS / "gl_checks.py")
    assert (result.returncode, result.stderr) == (0, "")

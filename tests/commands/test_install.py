import importlib
import re
import subprocess
import sys
import sysconfig
import venv

import pytest
from support import ROOT, SMALL_RUN, latest, small_config, train

from dreamer.envs.opening import make_environment
from dreamer.envs.probe import probe_environment
from dreamer.errors import DreamerError


@pytest.mark.parametrize(
    "name", ["train", "check", "diagnose", "evaluate", "export", "plot", "dashboard"]
)
def test_the_version_is_the_changelogs_newest(name, monkeypatch, capsys):
    newest = re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    monkeypatch.setattr(sys, "argv", [name, "--version"])
    with pytest.raises(SystemExit) as ending:
        importlib.import_module(f"dreamer.{name}").main()
    assert (ending.value.code, capsys.readouterr().out) == (0, f"dreamer {newest}\n")


def test_gymnasium_needs_neither_dm_control_nor_mujoco(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['dm_control'] = sys.modules['mujoco'] = None"
    )
    result = train(
        tmp_path / "run",
        *("env=gym", "env.id=CartPole-v1", "collector=inline", "compile=false"),
        environment={"PYTHONPATH": f"{ROOT}:{tmp_path}"},
    )
    assert result.returncode == 0, result.stderr
    assert latest(tmp_path / "run", "updates") > 0


@pytest.mark.parametrize("obs", ["state", "pixels"])
def test_without_dm_control_the_walker_says_what_to_install(obs, monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    config = small_config("env=walker", f"env.obs={obs}").env
    with pytest.raises(DreamerError, match="pip install --no-deps dm_control"):
        probe_environment(config, 60, 1)
    with pytest.raises(DreamerError, match="pip install --no-deps dm_control"):
        make_environment(config, 0)


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    def run(*arguments):
        return subprocess.run(
            arguments, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True
        ).stdout.strip()

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", ROOT)
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--quiet",
        "--no-deps",
        *tmp_path.glob("*.whl"),
    )
    # Borrow the dependencies. The checkout's own .pth file is not read from there.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-I", "-c", "import dreamer; print(dreamer.__file__)").startswith(
        str(packages)
    )
    run(
        python, "-I", "-m", "dreamer.train", "env=walker", *SMALL_RUN, "compile=true", "run_dir=run"
    )
    assert latest(tmp_path / "run", "updates") > 0

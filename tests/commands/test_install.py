import subprocess
import sys
import sysconfig
import venv

from support import ROOT, SMALL_RUN, latest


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

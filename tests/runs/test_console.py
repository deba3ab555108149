from types import SimpleNamespace

from dreamer.loggers import console


def test_the_time_left_is_not_guessed_from_the_start_up(monkeypatch, capsys):
    clock = iter([0, 400, 405, 410, 500])
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    progress = console.Progress(0, 20_000)
    progress.show(2000, 1, None)
    progress.show(3000, 50, None)
    progress.show(4000, 100, 12.5)
    progress.show(20_000, 900, 700, final=True)
    assert capsys.readouterr().out.splitlines() == [
        "2,000/20,000 frames, return -, 1 updates, 5 frames/s, ? left",
        "4,000/20,000 frames, return 12.5, 100 updates, 200 frames/s, 01:20 left",
        "20,000/20,000 frames, return 700, 900 updates, 40 frames/s, 00:00 left",
    ]


def test_a_slow_run_that_makes_progress_never_shows_no_speed(monkeypatch, capsys):
    clock = iter(range(0, 1000, 10))
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    progress = console.Progress(0, 20_000)
    for updates, frames in enumerate([0, 2000, 2004, 2004, 2004, 2004]):
        progress.show(frames, updates, None)
    speeds = [line.split(", ")[3] for line in capsys.readouterr().out.splitlines()]
    assert speeds == [f"{speed} frames/s" for speed in ("?", 200, 0.4, 0.2, 0.13, 0.1)]

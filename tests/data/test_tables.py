"""Tables as people save them: the episodes that were played, or one message."""

from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from logs import OFFLINE, assert_holds, piece, read, save, tanks

from dreamer.errors import DreamerError

PLAYED = tanks(3)
SHORTENED = [piece(episode) for episode in PLAYED]
NAMED = ("data.columns.observations=[level,clock]", "data.columns.actions=valve")


def table(time=datetime.isoformat, number=str, start=datetime(2026, 1, 12, 23, 50)):
    """A row a minute, and an hour between episodes. The first runs through midnight."""
    rows = [["time", "level", "clock", "valve", "reward"]]
    for n, e in enumerate(PLAYED):
        for t, values in enumerate(np.c_[e["observations"][:-1], e["actions"], e["rewards"]]):
            rows.append([time(start + timedelta(minutes=80 * n + t)), *map(number, values)])
    return rows


def text(rows, mark=","):
    return "".join(mark.join(row) + "\n" for row in rows)


def changed(line, column, value, rows=None):
    rows = rows or table()
    rows[line - 1][column] = value
    return rows


def dated(spelling, **start):
    return text(table(lambda moment: moment.strftime(spelling), **start))


def without_time(name, value):
    return text([[name, *table()[0][1:]]] + [[value(i), *r[1:]] for i, r in enumerate(table()[1:])])


def write(folder, content, name="log.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


HEADER, *BODY = table()
SAVED_AS = {
    "clean": text(table()),
    "Excel in Germany": "\ufeffsep=;\r\n"
    + text(table(lambda t: f"{t:%d.%m.%Y %H:%M}", lambda x: str(x).replace(".", ",")), ";"),
    "tabs, old line ends": text(table(), "\t").replace("\n", "\r"),
    "quoted commas": text(table(number=lambda x: f'"{x!s}"'.replace(".", ","))),
    "exponents and minus signs": text(table(number=lambda x: f"{x:.8E}".replace("-", "−"))),
    "a title, capitals and units": text(
        [["Tank 3: level", "by minute"], [], [f" {name.upper()} " for name in HEADER]]
    )
    + text([["UTC", "m", "", "m3/s", "-"], *BODY]),
    "empty rows": text([HEADER, *BODY[:5], [], [" "], [""] * 5, *BODY[5:], []]),
    "two exports that overlap": text([HEADER, *BODY[:30], HEADER, *BODY[25:]]),
    "out of order": text([HEADER, *BODY[::-2], *BODY[::2]]),
    "other columns": text([["note", *HEADER, ""]] + [['"a, b"', *row, ""] for row in BODY]),
    "a last line cut short": text(table()) + "2026-01-13T02:50:00,0.5",
    "month first": dated("%m/%d/%Y %I:%M %p"),
    "short years": dated("%d/%m/%y %H:%M"),
    "month names": dated("%d %b %Y %H:%M:%S"),
    "either order, in one day": dated("%d/%m/%Y %H:%M", start=datetime(2026, 1, 2)),
    "no date": dated("%H:%M:%S", start=datetime(2026, 1, 2)),
    "date and time apart": "date," + dated("%Y/%m/%d,%H:%M"),
    "summer time": text(
        table(lambda t: f"{t}+01:00" if t.day == 12 else f"{t + timedelta(hours=1)}+02:00")
    ),
    "seconds that jitter": text(table(lambda t: str(t.timestamp() + 5 * (t.minute % 3)))),
    "episodes by name": without_time("Episode", lambda i: "cab"[i // 20]),
    "episodes by flag": without_time("truncated", lambda i: str(i % 20 == 19).upper()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_other_forms_give_the_same_episodes(tmp_path, form):
    assert_holds(write(tmp_path, SAVED_AS[form]), SHORTENED, *NAMED)


@pytest.mark.parametrize(
    ("column", "blank", "stop"),
    [(0, "", 6), (1, "", 6), (2, "NaN", 6), (3, "#N/A", 7), (4, " ", 7)],
)
def test_no_move_across_a_blank_is_learnt(tmp_path, column, blank, stop):
    write(tmp_path, text(changed(9, column, blank)))  # Step 7.
    first = [piece(PLAYED[0], 0, stop), piece(PLAYED[0], 8)]
    assert_holds(tmp_path, first + SHORTENED[1:], *NAMED)


def test_observations_that_came_after_their_actions(tmp_path, caplog):
    rows = [[*after[:3], *before[3:]] for before, after in pairwise(BODY)]
    write(tmp_path, text([HEADER, *(row for i, row in enumerate(rows) if i % 20 < 19)]))
    assert_holds(tmp_path, [piece(e, 1) for e in PLAYED], *NAMED, "data.observed=after")
    assert "one step" not in caplog.text
    read(tmp_path, *OFFLINE, *NAMED)
    assert "one step later predicts" in caplog.text


def test_machines_side_by_side_in_parquet_with_lists(tmp_path):
    rows = [
        {"obs": e["observations"][t], "action": e["actions"][t, 0], "reward": e["rewards"][t]}
        | {"tank": f"T{n}", "Timestamp": pd.Timestamp(t, unit="s", tz="CET")}
        for t in range(20)
        for n, e in enumerate(PLAYED)
    ]
    rows[3 * 7]["obs"] = None
    pd.DataFrame(rows).to_parquet(tmp_path / "log.parquet")
    expected = [piece(PLAYED[0], 0, 6), piece(PLAYED[0], 8), *SHORTENED[1:]]
    assert_holds(tmp_path, expected, "data.columns.episode=tank")
    with pytest.raises(DreamerError, match=r"same 'Timestamp'.*data\.columns\.episode"):
        read(tmp_path, *OFFLINE)


EITHER_ORDER = dated("%d/%m/%Y %H:%M", start=datetime(2026, 1, 2, 23, 50))
EITHER_MARK = "obs;action\n" + "".join(f"1.{n:03};{n % 2}\n" for n in range(30))
REFUSED = {
    "a word": (text(changed(9, 1, "Bad Input")), "line 9 has 'Bad Input' under 'level'"),
    "two marks": (text(changed(9, 1, "0,5"), ";"), "line 9 has '0,5'"),
    "bare decimal commas": (text(changed(9, 1, "0,5")), "line 9 has 6 cells"),
    "a total": (text([*table(), ["Total", "1", "2", "3", "4"]]), "line 62 has 'Total'"),
    "one time twice": (text(changed(9, 0, BODY[0][0])), "lines 2 and 9"),
    "uneven times": (without_time("time", lambda i: str(1.2**i)), "Resample"),
    "day or month": (EITHER_ORDER, "data.columns.dates=day_first"),
    "times by another name": (text(changed(1, 0, "Zeit")), "'Zeit' looks like the time"),
    "a misspelt column": (text(changed(1, 1, "levels")), "Did you mean 'levels'?"),
    "one name twice": (text(changed(1, 4, "Level")), "two columns named"),
    "an empty column": (text([HEADER] + [[*r[:2], "", *r[3:]] for r in BODY]), "'clock' has no"),
    "a stray quote": (text(changed(9, 1, '"1')), "stray quote"),
    "UTF-16": (text(table()).encode("utf-16"), "UTF-8"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_what_is_ambiguous_gets_one_line(tmp_path, fault):
    content, words = REFUSED[fault]
    with pytest.raises(DreamerError) as refusal:
        read(write(tmp_path, content), *OFFLINE, *NAMED)
    message = str(refusal.value)
    assert message.startswith(f"{tmp_path / 'log.csv'}: ")
    assert "\n" not in message
    assert words in message


def test_settings_settle_what_is_ambiguous(tmp_path):
    assert_holds(write(tmp_path, EITHER_ORDER), SHORTENED, *NAMED, "data.columns.dates=day_first")
    with pytest.raises(DreamerError, match=r"line 2 has '1\.000'.*data\.columns\.decimal"):
        read(write(tmp_path, EITHER_MARK), *OFFLINE)
    for mark, second in (("point", 1.001), ("comma", 1001)):
        rows = read(tmp_path, *OFFLINE, f"data.columns.decimal={mark}")[0]
        assert rows.column("vector")[1] == pytest.approx([second])


def test_tables_beside_other_files(tmp_path, caplog):
    write(save(tmp_path, PLAYED[:1]), text(table()))
    assert_holds(write(tmp_path, "", "more.xlsx"), PLAYED[:1])
    assert "log.csv: its columns are: time, level, clock, valve, reward" in caplog.text
    assert "more.xlsx" in caplog.text
    write(write(tmp_path, text([HEADER]), "idle.csv"), "", "failed.csv")
    assert_holds(tmp_path, PLAYED[:1] + SHORTENED, *NAMED)
    assert "idle.csv: it has a header, and no rows" in caplog.text
    assert "failed.csv: it is empty" in caplog.text
    write(tmp_path, text([HEADER, *BODY[::2]]), "slow.csv")
    with pytest.raises(DreamerError, match=r"slow\.csv has a step every 120, and .* every 60"):
        read(tmp_path, *OFFLINE, *NAMED)
    write(tmp_path, text([row[::-1] for row in table()]), "slow.csv")
    assert_holds(tmp_path, PLAYED[:1] + 2 * SHORTENED, *NAMED)


def test_a_time_that_is_observed_still_shows_the_gaps(tmp_path):
    write(tmp_path, "time,action\n" + "".join(f"{t},{t % 2}\n" for t in (0, 1, 2, 7, 8, 9)))
    rows = read(tmp_path, *OFFLINE, "data.columns.observations=time")[0]
    assert rows.column("vector")[rows.column("is_first"), 0].tolist() == [0, 7]


def test_a_pattern_that_gives_two_files_other_orders(tmp_path):
    write(
        write(tmp_path, "t_a,t_b,action\n1,2,0\n3,4,1\n"), "t_b,t_a,action\n2,1,0\n4,3,1\n", "z.csv"
    )
    with pytest.raises(DreamerError, match=r"t_a, t_b, action, and .* t_b, t_a, action"):
        read(tmp_path, *OFFLINE, "data.columns.observations=t_*")


def test_a_table_in_another_encoding_is_not_left_out_of_its_folder(tmp_path):
    content = "obs,action,note\n" + "1,0.5,°C\n2,0.25,°C\n" * 20
    write(write(tmp_path, content), content.encode("cp1252"), "second.csv")
    with pytest.raises(DreamerError, match=r"second\.csv: it is not UTF-8"):
        read(tmp_path, *OFFLINE)


def test_lists_in_a_table_count_towards_its_memory_if_they_are_read(tmp_path, monkeypatch):
    values, file = np.random.default_rng(0).random((200, 100)), tmp_path / "log.parquet"
    columns = {"obs": list(values), "level": values[:, 0], "action": values[:, 1]}
    pd.DataFrame(columns).to_parquet(file, row_group_size=50)
    monkeypatch.setattr("dreamer.data.loading.memory_limit", lambda: 2 * values.nbytes)
    assert len(read(file, *OFFLINE, "data.columns.observations=level")[0]) == 200
    with pytest.raises(DreamerError, match="of memory to read"):
        read(file, *OFFLINE)


def test_a_table_is_refused_where_its_text_would_fit_and_its_numbers_not(tmp_path, monkeypatch):
    (file := tmp_path / "log.csv").write_text("obs,action\n" + "1,0.5\n2,0.25\n" * 500)
    monkeypatch.setattr("dreamer.data.loading.memory_limit", lambda: 6 * file.stat().st_size)
    with pytest.raises(DreamerError, match="of memory to read"):
        read(file, *OFFLINE)

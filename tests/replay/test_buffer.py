import collections
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import IMAGE, TORQUES, assert_identical
from tensordict import TensorDict

from dreamer.errors import DreamerError
from dreamer.records import Column, allocate, block_bytes, row_layout
from dreamer.replay import budget
from dreamer.replay.buffer import ReplayBuffer
from dreamer.replay.storage import Storage
from dreamer.runs.journal import entry_files, read_segments, write_entry
from dreamer.spaces import Spaces
from dreamer.training.run_settings import load_config

LAYOUT = dict.fromkeys(("label", "h", "z"), Column((), torch.int64))
APPENDS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 15)), min_size=1, max_size=20)


def make_buffer(length=10, window=4, **options):
    return ReplayBuffer(Storage(LAYOUT, 3, length), window, **options)


def append(buffer, stream, count):
    """Rows labelled 1000 * stream + serial."""
    labels = (1000 * stream + buffer.storage.cursor[stream] + torch.arange(count))[:, None]
    buffer.append(stream, TensorDict(dict.fromkeys(LAYOUT, labels), batch_size=(count, 1)))


def contents(buffer):
    return buffer.storage.read(buffer.storage.held_since(buffer.storage.oldest))


@given(APPENDS, st.booleans())
def test_windows_are_exactly_the_unbroken_runs_of_held_rows(appends, online):
    buffer, model = make_buffer(online=online), [[], [], []]
    for stream, count in appends:
        append(buffer, stream, count)
        model[stream] += [1000 * stream + len(model[stream]) + i for i in range(count)]
    held = [rows[-10:] for rows in model]
    windows = {tuple(rows[i : i + 4]) for rows in held for i in range(len(rows) - 3)}
    assert len(buffer) == sum(map(len, held))
    if windows:
        assert set(map(tuple, buffer.sample(500)[0]["label"].tolist())) == windows
    else:
        with pytest.raises(ValueError, match="window"):
            buffer.sample(1)


def test_windows_are_uniform_over_streams_of_unequal_length():
    buffer = make_buffer()
    append(buffer, 0, 5)
    append(buffer, 2, 27)
    counts = collections.Counter(buffer.sample(45_000)[0]["label"][:, 0].tolist())
    assert list(counts.values()) == pytest.approx([5000] * 9, rel=0.06)


def test_recency_favours_the_newest_windows_by_its_power():
    buffer = make_buffer(recency=2)
    append(buffer, 0, 17)  # Wrapped, with seven windows.
    counts = collections.Counter(buffer.sample(98_000)[0]["label"][:, 0].tolist())
    expected = [2000 * (2 * age + 1) for age in range(7)]
    assert [counts[label] for label in sorted(counts)] == pytest.approx(expected, rel=0.06)


def test_windows_span_episodes_shorter_than_themselves():
    buffer = ReplayBuffer(Storage({"is_first": Column((), torch.bool)}, 1, 20), 6)
    buffer.append(
        0, TensorDict({"is_first": torch.arange(20)[:, None] % 2 == 0}, batch_size=(20, 1))
    )
    assert buffer.sample(8)[0]["is_first"].sum(1).tolist() == [3] * 8


@given(APPENDS)
def test_assigning_moves_no_cursor_and_skips_rows_overwritten_since_the_draw(appends):
    buffer = make_buffer()
    for stream in range(3):
        append(buffer, stream, 8)
    batch, index = buffer.sample(3)
    for stream, count in appends:
        append(buffer, stream, count)
    cursor = buffer.storage.cursor.copy()
    buffer[index] = TensorDict({"h": -1 - batch["label"]}, batch_size=batch.batch_size)
    rows = contents(buffer)
    assert (buffer.storage.cursor == cursor).all()
    assert_identical(
        rows["h"],
        torch.where(torch.isin(rows["label"], batch["label"]), -1 - rows["label"], rows["label"]),
    )


def test_the_online_queue_gives_each_new_window_once_oldest_first():
    buffer = make_buffer(length=100, online=True)
    for stream, count in ((1, 5), (0, 9), (1, 3)):
        append(buffer, stream, count)
    assert buffer.sample(3)[0]["label"][:, 0].tolist() == [1000, 0, 4]
    rest = buffer.sample(200)[0]["label"][:, 0].tolist()
    assert rest[0] == 1004
    assert len(set(rest)) == 11


def test_fields_that_are_not_tensors_or_not_known_are_refused_by_name():
    buffer, rows = (
        make_buffer(),
        TensorDict(dict.fromkeys(LAYOUT, torch.zeros(2, 1)), batch_size=(2, 1)),
    )
    with pytest.raises(DreamerError, match="'note' is a NonTensor"):
        buffer.append(0, rows.clone().set_non_tensor("note", "hello"))
    with pytest.raises(DreamerError, match="extra"):
        buffer.append(0, rows.clone().set("extra", torch.zeros(2, 1)))
    assert len(buffer) == 0


@given(APPENDS, st.sampled_from([10, 40]))
def test_the_journal_restores_a_wrapped_and_rewritten_buffer(appends, new_length):
    buffer, entry = make_buffer(online=True), None
    append(buffer, 0, 4)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda fd: None)
        for number, (stream, count) in enumerate(appends):
            append(buffer, stream, count)
            batch, index = buffer.sample(2)
            buffer[index] = {"z" if number % 5 else "label": batch["z"] + number}
            entry = write_entry(Path(folder), buffer, entry)
            buffer.mark_saved()
            assert sum(segment["count"] for segment in entry["latents"]) <= 1.5 * len(buffer)
        restored = make_buffer(new_length, online=True, seed=1)
        restored.load_state_dict(entry["state"], read_segments(Path(folder), entry))
    assert_identical(contents(restored), contents(buffer))
    assert restored.sample(20)[1].serial.tolist() == buffer.sample(20)[1].serial.tolist()


def test_a_save_writes_only_what_is_new(tmp_path):
    buffer = make_buffer(length=1000)
    append(buffer, 0, 900)
    first = write_entry(tmp_path, buffer, None)
    buffer.mark_saved()
    batch, index = buffer.sample(1)
    buffer[index] = {"h": batch["h"]}
    append(buffer, 1, 7)
    second = write_entry(tmp_path, buffer, first)
    assert [[segment["count"] for segment in second[kind]] for kind in ("rows", "latents")] == [
        [900, 7],
        [900, 11],
    ]
    assert entry_files(first).items() < entry_files(second).items()


def test_frames_are_stored_once_as_bytes_and_categorical_latents_as_indices():
    spaces = Spaces((IMAGE,), (TORQUES,))
    fast, v3 = (row_layout(spaces, load_config([f"recipe={r}"]).model.rssm) for r in ("fast", "v3"))
    assert block_bytes(fast, (100_000,)) <= 1.15 * 100_000 * 64 * 64 * 3
    assert v3["z"] == Column((32,), torch.uint8)


def test_disk_storage_holds_rows_and_leaves_no_file(tmp_path):
    memory = budget.reserve_on_disk(tmp_path, block_bytes(LAYOUT, (3, 10)))
    buffer = ReplayBuffer(Storage(LAYOUT, 3, 10, memory), 4)
    append(buffer, 1, 4)
    assert np.frombuffer(memory, np.int64)[10:14].tolist() == [1000, 1001, 1002, 1003]
    assert not list(tmp_path.iterdir())


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=8))
def test_rows_of_lost_files_leave_no_gap_and_join_no_episodes(saves):
    layout = LAYOUT | {"is_first": Column((), torch.bool), "reward": Column((), torch.float32)}
    buffer, restored = (ReplayBuffer(Storage(layout, 1, 20), 2, online=True) for _ in range(2))
    entry, sound, total = None, [], 0
    with tempfile.TemporaryDirectory() as folder:
        doomed = []
        for count, lost in saves:
            rows = allocate(layout, (count, 1))
            rows["label"] = rows["h"] = torch.arange(total, total := total + count)[:, None]
            buffer.append(0, rows)
            entry = write_entry(Path(folder), buffer, entry)
            buffer.mark_saved()
            doomed += [entry["rows"][-1]["file"]] * lost
            sound += [] if lost else range(total - count, total)
        for name in doomed:
            Path(folder, name).unlink()
        segments = read_segments(Path(folder), entry, lambda damage: None)
        lost = restored.load_state_dict(entry["state"], segments)
    rows, sound = contents(restored), [label for label in sound if label >= total - 20]
    assert rows["label"].tolist() == rows["h"].tolist() == sound
    assert lost == len(buffer) - len(sound)
    assert rows["is_first"][1:].tolist() == (np.diff(sound) > 1).tolist()

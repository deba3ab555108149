import pytest

from dreamer.cli.output import output_path, write_output
from dreamer.errors import DreamerError


def test_a_folder_is_refused_with_a_name_to_use(tmp_path):
    with pytest.raises(DreamerError, match=r"is a folder.*policy\.onnx"):
        output_path(str(tmp_path), tmp_path / "policy.onnx")


def test_missing_folders_are_made_and_a_file_in_the_way_is_named(tmp_path):
    write_output(page := tmp_path / "new" / "page.html", b"text")
    assert page.read_bytes() == b"text"
    with pytest.raises(DreamerError, match=r"Cannot write out=.*page\.html"):
        write_output(page / "below.html", b"")

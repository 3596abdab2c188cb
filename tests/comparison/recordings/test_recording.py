"""Recordings that passed through an editor. tests/porting/test_record.py covers writing and damage."""

import pytest

from ampbridge import SettingError
from ampbridge.comparison.compare import compare_files
from support import DATA

SAMPLE = DATA / "formats" / "recording-1.jsonl"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_a_byte_order_mark_or_windows_line_ends_change_nothing(tmp_path, encoding, newline):
    (tmp_path / "copy").write_text(SAMPLE.read_text(), encoding, newline=newline)
    result = compare_files(str(SAMPLE), str(tmp_path / "copy"))
    assert (result.matches, result.standard, len(result.b.steps)) == (True, "bit for bit", 3)


def test_a_recording_in_another_encoding_is_not_taken_for_a_log(tmp_path):
    (tmp_path / "copy").write_text(SAMPLE.read_text(), "utf-16")
    with pytest.raises(SettingError, match="recording that was reformatted"):
        compare_files(str(SAMPLE), str(tmp_path / "copy"))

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


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"accumulate":1', '"accumulate":' + "9" * 5000, "line 1 .it has a number that is too long"),
        ('"loss":', '"loss":' + "9" * 5000 + '.5,"was":', "line 2 .it has a number that is too long"),
        ('"allow_ops":[]', '"allow_ops":' + "[" * 900 + "]" * 900, "line 1 .it is nested too deeply"),
        ('"loss":', '"loss":' + "[" * 100_000, "line 2 .it is nested too deeply"),
        ('"view":[', '"view":[' + f"{2**62}," * 50_000, "line 1"),
    ],
    ids=["long integer", "long float", "deep", "very deep", "many axes"],
)
def test_a_value_beyond_the_limits_is_damage(tmp_path, old, new, cause):
    (tmp_path / "copy").write_text(SAMPLE.read_text().replace(old, new, 1))
    with pytest.raises(SettingError, match=f"damaged at {cause}"):
        compare_files(str(SAMPLE), str(tmp_path / "copy"))


def test_a_long_word_in_the_optimizer_is_only_a_note(tmp_path):
    (tmp_path / "copy").write_text(SAMPLE.read_text().replace("AdamW(", "AdamW(" + "w" * 200_000 + ", "))
    assert compare_files(str(SAMPLE), str(tmp_path / "copy")).matches

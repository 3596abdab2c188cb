"""Every well-formed file is read as it was written, however little it looks like prose."""

import codecs
import functools
import random

import pytest

from ampbridge import SettingError
from ampbridge.files import text as text_files

read_text = functools.partial(text_files.read_text, limit=2**25)
ENCODINGS = {
    "utf-8": b"",
    "utf-8-sig": b"",
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "cp1252": b"",
}
ROWS = "".join(f"{step},{1 / step}\n" for step in range(1, 400))
WESTERN = {
    "empty": "",
    "one letter": "a",
    "one accent": "é",
    "only accents": "éèêëàâ ÉÈ ñüß",
    "only symbols": "±°µ€£§ ½¿",
    "only punctuation": '{"":[[],{}]};;;###',
    "an accent in a comment": "dtype = 'fp16'  # réglé\n",
    "an accent after many rows": f"step,loss\n{ROWS}# naïve\n",
    "colours": "\x1b[32mloss\x1b[0m \x1b[1;31m2.5\x1b[0m µs\n" * 200,
    "backspaces": "1/9 [=>....]" + "\b" * 300 + "\x07 é\n",
    "a declaration that is wrong": "# encoding: cp1252, charset=utf-16\nname = 'tête'\n",
    "the signature of utf-7": "+/v8 é",
}
OTHER = {
    "one character": "損",
    "chinese in a comment": "dtype = 'fp16'  # 混合精度\n",
    "many scripts": "aЖ損ע€ไ한é" * 3,
    "emoji": "🚀🔥✅",
    "emoji in a comment": f"# 🚀 run 3 😊\nstep,loss\n{ROWS}",
    "progress bars": "".join(f"\x1b[A{n}%|{'█' * (n // 4)}▏▎▍| ━━╸ ⠋ {n}/99\n" for n in range(99)),
    "utf-8 that is valid as cp1252 too": "Ã© â€™ ÷ ━",
}
CASES = [
    pytest.param(text, encoding, id=f"{name}-{encoding}")
    for name, text in (WESTERN | OTHER).items()
    for encoding in ENCODINGS
    if name in WESTERN or encoding != "cp1252"
]


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding):
        (tmp_path / "file").write_bytes(ENCODINGS[encoding] + text.encode(encoding))
        return tmp_path / "file"

    return save


@pytest.mark.parametrize(("text", "encoding"), CASES)
def test_a_text_is_read_back_with_any_line_ending(saved, text, encoding):
    for newline in ("\n", "\r\n", "\r"):
        assert read_text(saved(text.replace("\n", newline), encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_random_characters_are_read_back(saved, encoding):
    rng = random.Random(0)
    ranges = [(14, 127), (128, 256), (256, 0xD800), (0x1F300, 0x1F700)]
    for _ in range(200):
        chosen = rng.sample(ranges, rng.randint(1, 2))
        text = "".join(chr(rng.randrange(*rng.choice(chosen))) for _ in range(rng.choice([1, 2, 5, 40])))
        assert read_text(saved(text, encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_large_log_with_one_accent_at_its_end(saved, encoding):
    """The library takes another path from 10 MB on."""
    text = ROWS * (10**7 // len(ROWS) + 1) + "# terminé\n"
    is_same = read_text(saved(text, encoding)) == text  # pytest would take minutes to show a difference.
    assert is_same


@pytest.mark.parametrize(
    ("encoding", "limit", "expected"),
    [
        ("utf-8", 8, "é"),
        ("utf-8", 12, "é損🚀 an"),
        ("utf-8-sig", 10, "é損"),
        ("utf-16-le", 8, "é損"),
        ("utf-16-be", 4, "é"),
    ],
)
def test_a_file_is_truncated_between_characters(saved, encoding, limit, expected):
    assert read_text(saved("é損🚀 and more", encoding), limit=limit, truncate=True) == expected


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_wherever_a_file_is_truncated_its_encoding_is_kept(saved, encoding):
    text = "Un thé à 5 €. " * 3 if encoding == "cp1252" else "Un thé 損失 🚀🔥 Жук ܐܒ. " * 3
    for limit in range(8, len(text.encode(encoding)), 2):
        head = read_text(saved(text, encoding), limit=limit, truncate=True)
        assert text.startswith(head)
        assert limit - 16 <= len(head.encode(encoding)) <= limit


@pytest.mark.parametrize(
    "content",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"\0\1",
        b"caf\xe9 \x81",
        "loss".encode("utf-16-le"),
        "loss".encode("utf-16")[:-1],
        "loss".encode("utf-32"),
    ],
    ids=["png", "nul", "in no encoding", "utf-16 without a mark", "utf-16 cut off", "utf-32"],
)
def test_what_is_not_text_is_refused_by_name(tmp_path, content):
    (tmp_path / "odd.bin").write_bytes(content)
    with pytest.raises(SettingError, match="odd.bin: it is not text"):
        read_text(tmp_path / "odd.bin")


def test_a_file_that_is_missing_or_too_large_is_refused_by_name(saved, tmp_path):
    assert read_text(saved("four", "utf-8"), limit=4) == "four"
    with pytest.raises(SettingError, match="file: it is larger than the limit"):
        read_text(saved("four!", "utf-8"), limit=4)
    with pytest.raises(SettingError, match="missing: No such file"):
        read_text(tmp_path / "missing")

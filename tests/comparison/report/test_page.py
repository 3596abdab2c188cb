"""The HTML page."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from ampbridge.cli import main
from support import DATA


@pytest.mark.parametrize("steps", [50_000, pytest.param(10**6, marks=pytest.mark.long)])
def test_a_long_run_gives_a_small_page(compare, steps):
    losses, row = np.random.default_rng(0).uniform(1, 2, steps).round(4), 765_432 % steps
    result = compare(losses, losses + (np.arange(steps) == row))
    assert result["first_difference"]["step"] == row + 1
    assert Path("out.html").stat().st_size < 60_000


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_names_stay_text(tmp_path, capsys):
    name = "<img src=x>[red]\x1b[2J"
    text = (DATA / "formats" / "recording-1.jsonl").read_text().replace("first", json.dumps(name)[1:-1])
    a, b = tmp_path / "<i>a", tmp_path / "b"
    a.write_text(text)
    b.write_text(re.sub(r'("step":3,"loss":)[^,]*', r"\g<1>7", text))
    assert main(["compare", str(a), str(b), "--html", str(tmp_path / "page")]) == 1
    page = Page(tmp_path / "page")
    assert not {"img", "i", "script", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.tags.count("svg") == 4
    assert "<img src=x>[red]\\x1b[2J.weight" in page.text
    assert "step 3, stage forward" in page.text

    b.write_text(f"{name} loss\n1\n")
    main(["compare", str(b), str(b)])
    printed = capsys.readouterr().out
    assert "<img src=x>[red]" in printed
    assert "\x1b" not in printed

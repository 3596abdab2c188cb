"""Loss logs as people save them."""

import json

import numpy as np
import pytest

from ampbridge import AmpError
from ampbridge.comparison.logs import tables

FORMS = {
    "plain": "step,loss\n1,2.5\n2,0.125\n",
    "semicolons": "Step;LOSS\r\n1;2,5\r\n2;0,125\r\n",
    "quoted commas": '"step","loss"\n"1","2,5"\n"2","1,25E-1"\n',
    "title": "Loss, run 3\nsaved on Monday\n\nstep\tloss\n\n1\t2.5\n\t\n2\t0.125\n",
    "title with cells": "Training loss;;\n;;\nstep;loss;note\n1;2,5;a, b\n2;0,125;\nTotal;2,625;\n",
    "aligned": "  iter   loss\n     1    2.5\n     2  0.125\n",
    "one column": "Training loss\n2,5\n0,125\n",
    "fenced": "```csv\nstep,loss\n1,2.5\n2,0.125\n```\n",
    "trailing commas": "step,loss,\n1,2.5,\n2,0.125,,\n",
    "trailing commas below the header": "step,loss\n1,2.5,\n2,0.125,\n",
    "json with trailing commas": '{"step": 1, "loss": 2.5,},\n{"step": 2, "loss": 0.125},\n',
    "full-width": "step,loss\n\uff11,\uff12\uff0e\uff15\n\uff12,\uff10.\uff11\uff12\uff15\n",
    "bare": "2.5\n0.125",
    "lightning": "epoch,step,train_loss,val_loss\n0,1,2.5,\n0,1,,9\n0,2,0.125,\n",
    "tensorboard": "Wall time,Step,Value\n1.7e9,1,2.5\n1.7e9,2,0.125\n",
    "steps within epochs": "epoch,step,loss\n0,0,2.5\n1,0,0.125\n",
    "newest first": "step,loss\n2,0.125\n1,2.5\n",
    "header again": 'step,loss\n1,"tensor(2.5000, grad_fn=<Mean>)"\nstep,loss\n2,0.125\n',
    "utf-16": "step\tloss\n1\t2.5\n2\t0.125\n".encode("utf-16"),
    "marked": "sep=;\nstep;loss\n1;2.5\n2;0.125\n".encode("utf-8-sig"),
    "cp1252": "# entraînement n° 3\nstep;loss\n1;2,5\n2;0,125\n".encode("cp1252"),
    "progress bars": '\x1b[32m50%|██▏ |\x1b[0m\r{"step": 1, "loss": 2.5}\n🚀 ━━╸\r{"step": 2, "loss": 0.125}\n',
    "json": '{"step": 1, "loss": 2.5}\n\n{"step": 1, "eval_loss": 9}\n{"step": 2, "loss": "0.125"}\n{"st',
    "nested": 'start\n{"Step": 1, "metrics": {"loss": 2.5}}\n{"Step": 2, "metrics": {"loss": 0.125}}\n',
    "printed": "{'loss': 2.5, 'epoch': 0.1}\n{'loss': 0.125, 'epoch': 0.2}\n",
    "trainer": json.dumps({"log_history": [{"step": 1, "loss": 2.5}, {"step": 2, "loss": 0.125}]}, indent=1),
    "trainer's summary": '{"step": 1, "loss": 2.5}\n{"step": 2, "loss": 0.125}\n{"step": 2, "train_loss": 1}',
}


@pytest.mark.parametrize("form", FORMS)
def test_one_log_in_many_forms(read, form):
    curve = read(FORMS[form])
    assert (curve.steps.tolist(), curve.losses.tolist()) == ([1, 2], [2.5, 0.125])


@pytest.mark.parametrize(
    "content", ["loss;x\nNaN;1\n-Inf;1\n1,5;1", '{"loss": NaN}\n{"loss": -inf}\n{"loss": 1.5}']
)
def test_losses_that_are_not_finite(read, content):
    np.testing.assert_array_equal(read(content).losses, [np.nan, -np.inf, 1.5])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "empty"),
        ("step,loss\n", "holds no value"),
        ("1,2.5\n2,2.4\n", "no header"),
        ("step,g_loss,d_loss\n1,2,3\n", "'g_loss', 'd_loss' could be the loss"),
        ("step,loss,loss\n1,2,3\n", "two columns"),
        ("step,loss\n1,2,5\n", "line 2 has 3 cells"),
        ("step;loss\n1;1,234\n", "'1,234' on line 2.*--decimal"),
        ("step;loss\n1;0,5\n2;0.4\n", "line 3"),
        ("step,loss\n1,2\n2,oops\n", "line 3 has 'oops'"),
        ("step,loss\n1,2\n2,1\n1,2\n", "step 1 appears twice, on lines 2 and 4"),
        ("step,loss\n1,2\n,1\n", "line 3 has a loss, but no whole number"),
        ('{"loss": 1}\n{"loss": }\n', "line 2 is not JSON"),
        ('{"loss": true}\n', "line 1 has True"),
        ('{"loss": [1, 2]}\n' * 2, "not a number"),
        ('{"loss": 1, "x": ' + "[" * 40 + "]" * 40 + "}", "limit of 32"),
        ('{"loss": ' + "[" * 100_000, "limit of 32"),
        (b"\x80\x04\0\0", "not text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_log_gets_its_cause(read, content, cause):
    with pytest.raises(AmpError, match=cause):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert read("loss;x\n1,234;1\n", decimal=",").losses.tolist() == [1.234]
    assert read("loss;x\n1,234;1\n", decimal=".").losses.tolist() == [1234]
    assert read("g,d\n1,2\n", loss_columns=["other", "D"]).losses.tolist() == [2]
    assert read("step,loss\n5,2\n5,1\n", step_columns=["none"]).steps.tolist() == [1, 2]
    assert read("step;loss\n500;0,5\n1.000;0,4\n").steps.tolist() == [500, 1000]
    assert read("step,loss\n1.000,0.5\n2.000,0.4\n").steps.tolist() == [1, 2]
    assert read("loss;scale\n0,5;65.536\n0,4;512\n").scales.tolist() == [65536, 512]


ROWS = "step,loss\n1,2.5\n2,0.125\n"
LINES = '{"step": 1, "loss": 2.5}\n{"step": 2, "loss": 0.125}\n'
MANY = ["loss", *(f"loss{index}" for index in range(999))]
LARGE = {
    "blank lines above": "\n" * 90_000 + ROWS,
    "blank lines within": ROWS.replace("\n2", "\n" * 90_000 + "2"),
    "blank lines above json": " \n" * 90_000 + LINES,
    "spaces between cells": ROWS.replace(",", " " * 100_000),
    "spaces in json": LINES.replace("{", "{" + " " * 100_000),
    "spaces in a title": "run" + " " * 100_000 + "three\n" + ROWS,
    "many totals": ROWS + "total,2.625\n" * 30_000,
    "many decimals": ROWS.replace("2.5", "2.5" + "0" * 5000),
    "wide header, short rows": ",".join(MANY) + "\n2.5\n0.125\n" + ",\n" * 50_000,
    "wide record, short records": json.dumps(dict.fromkeys(MANY, 2.5))
    + '\n{"loss": 0.125}'
    + "\n{}" * 50_000,
}


@pytest.mark.parametrize("form", LARGE)
def test_a_large_and_odd_log_is_read(read, form):
    curve = read(LARGE[form])
    assert (curve.steps.tolist(), curve.losses.tolist()) == ([1, 2], [2.5, 0.125])


@pytest.mark.parametrize(
    ("form", "filling", "cause"),
    [
        ("step,loss\n1,@\n", "9" * 5000, "line 2 has a number that is too long, under 'loss'"),
        ("step;loss\n1;@,5\n", "9" * 5000, "line 2 has a number that is too long, under 'loss'"),
        ("step,loss\n@,1\n", "9" * 5000, "line 2 has a number that is too long, under 'step'"),
        ('{"loss": 1}\n{"loss": @}', "9" * 5000, "line 2 has a number that is too long"),
        ('{"loss": 1}\n{"loss": @.5}', "9" * 5000, "line 2 has a number that is too long"),
        ('[{"loss": @}]', "9" * 5000, "number that is too long"),
        ('[{"loss": @}]', "9" * 400, "number that is too long"),
        ("{'loss': [@]}", "9" * 5000, "number that is too long"),
        ('{"log_history": [{"loss": 1, "step": @}]}', "9" * 5000, "number that is too long"),
        ("[[1, @", "[" * 100_000, "limit of 32"),
        ("{'loss': @", "[" * 100_000, "limit of 32"),
        ('{"loss": 1}\n{"loss": 1@}\n', "," * 50_000, "line 2 is not JSON"),
        ('{"loss": 1}\n{"loss": "@}\n', '\\"' * 100_000, "line 2 is not JSON"),
        ("step,loss\n1,tensor(@\n", "1" * 100_000, "not a number"),
        ("step,loss\n1,@\n", "\u0301\u0316" * 50_000, "not a number"),
        ('{"loss": 1, "@": {"a": 1}}', "k" * 100_000, "longer than the limit"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_large_and_odd_log_is_refused(read, form, filling, cause):
    with pytest.raises(AmpError, match=cause):
        read(form.replace("@", filling))


def test_lines_are_counted_with_the_blank_ones(read):
    with pytest.raises(AmpError, match="line 203 has 'oops'"):
        read("\n" * 200 + "step,loss\n\n1,oops\n")


def test_the_limit_of_size(read, monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_FILE", 10)
    with pytest.raises(AmpError, match="larger than the limit"):
        read(FORMS["plain"])

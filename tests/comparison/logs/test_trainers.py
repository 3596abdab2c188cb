"""Logs in the layouts that trainers and dashboards write. Each holds the losses 2.5, 1.5 and 0.125."""

import json

import pytest

from ampbridge import AmpError
from ampbridge.cli import main

LOSSES = [2.5, 1.5, 0.125]
HISTORY = {"head_loss": [1, 1, 1], "loss": LOSSES, "val_loss": [9]}
RECORDS = [
    {"loss": 2.5, "grad_norm": float("nan"), "epoch": 0.5, "step": 10},
    {"loss": 1.5, "grad_norm": None, "epoch": 1.0, "step": 20},
    {"eval_loss": 9, "epoch": 1.0, "step": 20},
    {"loss": 0.125, "grad_norm": 0.8, "epoch": 1.5, "step": 30},
    {"train_loss": 1.375, "epoch": 1.5, "step": 30},
]
PRINTED = (
    "\r  0%|    | 0/3 [00:00<?, ?it/s]\r     \r{'loss': '2.5', 'grad_norm': '0.8', 'epoch': '0.5'}\n"
    "\r 33%|█▋  | 1/3 [00:00<00:00, 20.58it/s]{'loss': 1.5, 'grad_norm': tensor(0.8, device='cuda:0')}\n"
    "\r     \r\x1b[A{'eval_loss': '9', 'epoch': '1'}\n"
    "\r     \r\x1b[A{'loss': '0.125', 'grad_norm': 'nan', 'epoch': '1.5'}\n"
    "{'train_runtime': '0.0316', 'train_loss': '1.375', 'epoch': '1.5'}\n"
)


def chart(axis, lines):
    """Export lines as Weights & Biases does: each cell quoted, and each line beside its two bounds."""
    columns = {axis: [0, 1, 2]}
    for name, values in lines.items():
        columns |= {name: values, f"{name}__MIN": [0.1] * 3, f"{name}__MAX": [9] * 3}
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)


def lightning(name):
    return (
        f"epoch,{name}_epoch,{name}_step,aux_loss_step,lr-SGD,step,val_loss_epoch,val_loss_step\r\n"
        ",,,,0.1,0,,\r\n0,,2.5,7,,0,,\r\n0,,1.5,7,,1,,\r\n,,,,,0,,9\r\n0,,,,,1,9,\r\n0,2,,,,1,,\r\n1,,0.125,7,,2,,\r\n"
    )


FROM_0, FROM_1, BY_10 = [0, 1, 2], [1, 2, 3], [10, 20, 30]
LOGS = {
    "wandb": (chart("Step", {"loss": LOSSES}), FROM_0),
    "wandb with a run": (chart("Step", {"brisk-sea-3 - train/loss": LOSSES}), FROM_0),
    "wandb with a misleading run": (
        chart("trainer/global_step", {"test-loss-scale - _step": BY_10, "test-loss-scale - loss": LOSSES}),
        FROM_0,
    ),
    "wandb by epoch": (
        chart("epoch", {"a - _step": BY_10, "a - val_loss": FROM_1, "a - loss": LOSSES}),
        FROM_0,
    ),
    "wandb of lightning": (chart("Step", {"a - loss_epoch": FROM_1, "a - loss_step": LOSSES}), FROM_0),
    "wandb of keras": (chart("Step", {"a - epoch/loss": FROM_1, "a - batch/loss": LOSSES}), FROM_0),
    "lightning": (lightning("loss"), FROM_0),
    "lightning with a prefix": (lightning("train/loss"), FROM_0),
    "lightning with a long prefix": (lightning("training_loss"), FROM_0),
    "keras csv": ("epoch,head_loss,loss,val_loss\r\n0,1,2.5,NA\r\n1,1,1.5,9\r\n2,1,0.125,NA\r\n", FROM_0),
    "keras history": (json.dumps(HISTORY), FROM_1),
    "keras history, indented": (json.dumps(HISTORY, indent=2), FROM_1),
    "keras history, pasted": (f"```json\n// run 3\n{json.dumps(HISTORY)}\n```\n", FROM_1),
    "keras history, printed": (f"{HISTORY}\n", FROM_1),
    "keras history, nested": (
        json.dumps({"history": HISTORY, "epoch": FROM_0, "params": {"steps": 9}}),
        FROM_0,
    ),
    "keras history through pandas": (
        '{"loss":{"0":2.5,"1":1.5,"2":0.125},"mae":{"0":1,"1":1,"2":1}}',
        FROM_1,
    ),
    "keras losses alone": (json.dumps(LOSSES), FROM_1),
    "tensorboard json": ("[[1.7e9, 10, 2.5], [1.7e9, 20.0, 1.5], [1.7e9, 30, 0.125]]", BY_10),
    "trainer state": (json.dumps({"global_step": 30, "log_history": RECORDS}, indent=2), BY_10),
    "trainer history, printed": (str(RECORDS), BY_10),
    "trainer output": (PRINTED, FROM_1),
}


@pytest.mark.parametrize("source", LOGS)
def test_a_trainers_log_needs_no_option(read, source):
    text, steps = LOGS[source]
    curve = read(text)
    assert (curve.steps.tolist(), curve.losses.tolist()) == (steps, LOSSES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (chart("Step", {"a - loss": LOSSES, "b - loss": LOSSES}), "any of 'a - loss', 'b - loss' could be"),
        (chart("Step", {"focal-loss - accuracy": LOSSES}), "none of its columns"),
        ('{"accuracy": [0.5, 0.6]}', "none of its columns .'accuracy'."),
        ('{"loss": []}', "holds no value"),
        ('{"loss": [2.5, "oops"]}', "item 2 has 'oops'"),
        ('{"loss": [2.5, 1.5', "line 1 is not JSON"),
        ('{"step": [1, 2, 3, 4], "loss": [2.5, 1.5]}', "differ in length"),
        ("[[1, 2.5, 0.5], [2, 1.5, 0.6]]", "not TensorBoard's"),
        ("Epoch 1/1\n1/1 - 1s - 1s/step - loss: 5.4727\n", "printed lines.*CSVLogger"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refusal_gives_the_real_cause(read, content, cause):
    with pytest.raises(AmpError, match=cause):
        read(content)


def test_an_event_file_is_refused_with_the_cure(read):
    with pytest.raises(AmpError, match="TensorBoard.*CSV or JSON"):
        read(b"\x18\0\0\0\0\0\0\0", name="events.out.tfevents.1700000000.host.1.0")


def test_other_columns_can_be_chosen(read):
    assert read(lightning("loss"), loss_columns=["loss_epoch"]).losses.tolist() == [2]
    assert read(json.dumps(HISTORY), loss_columns=["val_loss"]).losses.tolist() == [9]
    assert read(chart("Step", {"a - loss": FROM_1, "a - nll": LOSSES}), loss_columns=["nll"]).losses[0] == 2.5


def test_the_loss_scale_is_that_of_the_chosen_run(read):
    lines = {"a - loss": FROM_1, "a - loss_scale": [4] * 3, "b - loss": LOSSES, "b - loss_scale": [8] * 3}
    assert read(chart("Step", lines), loss_columns=["b - loss"]).scales.tolist() == [8] * 3


def test_two_runs_of_one_chart_are_compared_with_each_other(tmp_path, capsys):
    path = tmp_path / "chart.csv"
    path.write_text(chart("Step", {"a - loss": LOSSES, "b - loss": [2.5, 1.75, 0.125]}))
    assert (
        main(["compare", str(path), str(path), "--loss-column", "a - loss", "--loss-column", "b - loss"]) == 1
    )
    assert "The loss is 1.5 in A and 1.75 in B." in capsys.readouterr().out

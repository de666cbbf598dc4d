from pathlib import Path

from mlx_vlmtrain.reporting.charts import History


def test_chart_coordinates_and_a_spike_that_thinning_keeps():
    history = History(Path("none"))
    for line in ({"step": 1, "loss": 4}, {"step": 2, "loss": 1}, {"step": 2, "val_loss": 2}):
        history.add(line)
    chart = history.loss_chart()
    assert [line.points for line in chart.lines] == ["50,0 100,75", "100,50"]
    assert chart.y_ticks == [(100, "0"), (75, "1"), (50, "2"), (25, "3"), (0, "4")]
    for step in range(3, 5000):
        history.add({"step": step, "loss": 50 if step == 2500 else 1})
    assert ",0 " in history.loss_chart().lines[0].band

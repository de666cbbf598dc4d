import json
from pathlib import Path

import pytest
from support.colours import shade_rows
from support.ours import train
from support.predicting import scripted
from support.reader_samples import boxes
from support.rows import picture

from mlx_vlmtrain import InputError, load
from mlx_vlmtrain.ingest import ReadOptions, read

CAT = "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,200),(500,800)<|box_end|>"


@pytest.fixture
def model(tiny, monkeypatch):
    for name in ("my photos/a é.png", "my photos/b.png"):
        Path(name).parent.mkdir(exist_ok=True)
        picture(200, 100, len(name)).save(name)
    scripted(monkeypatch, [CAT, "No objects found."])
    return load(tiny("qwen2_vl"))


def test_pre_annotations_are_in_percent_and_their_corrected_export_trains(model, capsys):
    model.predict("my photos", "tasks.json", prompt="Find cats.")
    tasks = json.loads(Path("tasks.json").read_text())
    assert tasks[0]["data"] == {"image": "/data/local-files/?d=my%20photos/a%20%C3%A9.png", "question": "Find cats."}
    (region,) = tasks[0]["predictions"][0]["result"]
    assert (region["type"], region["original_width"], region["original_height"]) == ("rectanglelabels", 200, 100)
    assert region["value"] == {"x": 10, "y": 20, "width": 40, "height": 60, "rotation": 0, "rectanglelabels": ["cat"]}
    assert '<Label value="cat"' in capsys.readouterr().err and tasks[1]["predictions"][0]["result"] == []
    with pytest.raises(InputError, match="pre-annotations that nobody has checked"):
        read("tasks.json", ReadOptions())

    region["value"]["width"] = 50
    exported = [task | {"annotations": task["predictions"]} for task in tasks]
    Path("export.json").write_text(json.dumps(exported))
    first, second = read("export.json", ReadOptions()).rows
    assert (boxes(first), boxes(second), first.turns[0].text) == ([("cat", 10, 20, 60, 80)], [], "Find cats.")
    assert Path(first.images[0].name) == Path("my photos/a é.png").absolute()


def test_the_same_call_continues_and_another_file_is_not_replaced(model):
    for _ in range(2):  # the script has answers for only one
        model.predict("my photos", "my photos/tasks.json", prompt="Find cats.")
    assert len(json.loads(Path("my photos/tasks.json").read_text())) == 2
    Path("export.json").write_text("[]")
    with pytest.raises(InputError, match="would be lost"):
        model.predict("my photos", "export.json", prompt="Find cats.")


def test_pages_and_models_of_other_answers_are_refused(model, tiny):
    picture(50, 50).save("scan.pdf")
    with pytest.raises(InputError, match="not one picture"):
        model.predict(["scan.pdf"], "tasks.json", prompt="Find cats.")
    with pytest.raises(InputError, match="is for boxes"):
        train(tiny("qwen2_vl"), shade_rows(range(2)), iters=1, metric_for_best_model="loss").model.predict(
            "my photos", "tasks.json"
        )

"""What the page makes of the data that it is given, and what its actions do."""

import io
import os
from pathlib import Path

import pytest
from PIL import Image
from support.media import greys, write_clip
from support.predicting import scripted
from support.reviewing import as_lora_reads, photos, sheet

from mlx_vlmtrain import InputError, load


def sort_into_folders(truth, root="photos"):
    for name, kind in truth.items():
        os.renames(f"photos/{name}", f"{root}/{kind}/{name}")


def names_of(state):
    return [own["name"] for own in state["classes"]]


def test_undo_takes_back_each_kind_of_step_even_after_a_restart(serve):
    photos()
    page = serve()
    page("label", ids=[0, 1], before="", answer="a")
    page.label("02.png", "b")
    page.label("00.png", "b")
    page("skip", id=3)
    page("rename_class", old="b", new="a")
    page = serve()
    assert (set(as_lora_reads().values()), names_of(page.state), page.state["skipped"]) == ({"a"}, ["a"], 1)
    page("undo")
    assert (as_lora_reads(), names_of(page.state)) == ({"00.png": "b", "01.png": "a", "02.png": "b"}, ["a", "b"])
    assert page("undo")["card"]["name"] == "03.png" and page.state["skipped"] == 0
    assert page("undo")["card"]["label"] == "a"
    page("undo")
    assert as_lora_reads() == {"00.png": "a", "01.png": "a"}
    assert not page("undo")["state"]["can_undo"] and sheet() == [] and page.labels() == {}


def test_classes_keep_their_keys_when_they_are_added_renamed_or_given_again(serve):
    photos()
    page = serve(choices=["pear", "apple"])
    page("add_class", name=" fig ")
    page.label("00.png", "pear")
    page("rename_class", old="pear", new="quince")
    assert "blank" in page.reply("rename_class", old="quince", new="")["error"]
    page("rename_class", old="fig", new="")
    assert names_of(serve(choices=["pear", "apple"]).state) == ["quince", "apple"]
    assert as_lora_reads() == {"00.png": "quince"}


def test_the_task_is_set_on_the_page_and_is_remembered(serve):
    photos()
    page = serve()
    page("set_task", question="Read it.", kind="fields", fields="shop, total,")
    page.label("00.png", values={"shop": " Alder ", "total": ""})
    assert "labels already" in page.reply("set_task", question="Read it.", kind="text")["error"]
    page("set_task", question="Read this receipt.", kind="fields")
    assert (sheet()[0]["question"], sheet()[0]["answer"]) == ("Read this receipt.", '{"shop": "Alder", "total": null}')
    assert [field["name"] for field in serve().state["form"]["fields"]] == ["shop", "total"]


def test_class_folders_are_labels_that_can_be_corrected_and_added_to(serve):
    truth = photos(12)
    sort_into_folders({name: kind for name, kind in truth.items() if name != "11.png"})
    page = serve()
    assert (page.state["labelled"], page("next")["card"]["name"]) == (11, "11.png")
    page.label("11.png", "blue")
    page.label("red/00.png", "green")
    assert as_lora_reads() == truth | {"00.png": "green"} and serve().labels()["red/00.png"] == "green"


@pytest.mark.parametrize("options", [{"choices": ["cat", "dog"]}, {"config": {"ignore": ["answers"]}}])
def test_folders_that_are_no_classes_give_no_labels(serve, options):
    sort_into_folders(photos(6))
    page = serve(**options)
    assert page.state["labelled"] == 0
    page.label("red/00.png", "cat")
    assert serve().labels() == {"red/00.png": "cat"}  # which is remembered


def test_a_picture_that_is_added_to_a_renamed_classs_folder_is_in_the_file_at_once(serve):
    truth = photos(7)
    os.rename("photos/06.png", "06.png")
    sort_into_folders({name: truth[name] for name in list(truth)[:6]})
    serve()("rename_class", old="red", new="rose")
    os.rename("06.png", "photos/red/06.png")
    assert "1 label in the names of its folders" in serve().state["notices"][0] and as_lora_reads()["06.png"] == "rose"


def test_a_test_split_is_neither_trained_nor_scored_on(serve):
    truth = photos(30)
    for split, names in (("train", list(truth)[:21]), ("test", list(truth)[21:])):
        sort_into_folders({name: truth[name] for name in names}, f"photos/{split}")
    page = serve()
    page.label("train/red/00.png", "red")
    splits = [row["split"] for row in sheet()]
    assert splits.count("test") == 9 and splits.count("validation") == page.state["for_scoring"] > 0


def test_the_datas_own_splits_are_kept(serve):
    truth = photos(9)
    for split, names in zip(("train", "val", "test"), (list(truth)[at : at + 3] for at in (0, 3, 6))):
        sort_into_folders({name: truth[name] for name in names}, f"photos/{split}")
    serve().label("train/red/00.png", "red")
    splits = {row["images"].split("/")[1]: row["split"] for row in sheet()}
    assert splits == {"train": "train", "val": "validation", "test": "test"} and len(as_lora_reads()) == 6


def test_a_table_gives_its_answers_its_questions_and_the_pictures_that_it_lacks(serve):
    photos(3)
    Path("photos/metadata.csv").write_text("file_name,question,answer\n00.png,Colour?,red\n01.png,Colour?,\n")
    page = serve()
    assert (page.state["pictures"], page.state["question"], page.labels()) == (3, "Colour?", {"00.png": "red"})


def test_a_picture_may_be_asked_several_questions(serve):
    photos(1)
    Path("rows.csv").write_text("image,question,answer\nphotos/00.png,Colour?,red\nphotos/00.png,Size?,\n")
    page = serve("rows.csv")
    card = page("next")["card"]
    page("label", ids=[card["id"]], before="", answer="small")
    assert [(row["question"], row["answer"]) for row in sheet("rows-labels.csv")] == [
        ("Colour?", "red"),
        ("Size?", "small"),
    ]


def test_predicts_guesses_are_suggestions_and_not_labels(serve, tiny, monkeypatch):
    photos(2)
    scripted(monkeypatch, ["a long guess", "another"])
    load(tiny("qwen2_vl")).predict("photos", "answers.csv", prompt="What?")
    page = serve("answers.csv")
    assert page.labels() == {} and page.cards()["photos/00.png"]["suggestion"]["answer"] == "a long guess"


def test_documents_show_their_pages_clips_their_frames_and_a_broken_picture_its_fault(serve):
    photos(2)
    first, *others = (Image.new("RGB", (80, 120), colour) for colour in ("red", "green", "blue"))
    first.save("photos/scan.pdf", save_all=True, append_images=others)
    write_clip("photos/clip.mp4", greys(12))
    Path("photos/00.png").write_bytes(Path("photos/01.png").read_bytes()[:200])
    Path("photos/torn.pdf").write_bytes(b"%PDF-1.4")
    page = serve()
    cards = page.cards()
    assert (cards["scan.pdf"]["pages"], cards["clip.mp4"]["pages"]) == (3, 6) and "torn.pdf" in cards["torn.pdf"][
        "fault"
    ]
    third = Image.open(io.BytesIO(page.request("GET", f"picture/{cards['scan.pdf']['id']}/2/screen").content))
    assert third.getpixel((9, 9))[2] > 240 and third.height > third.width > 1000
    assert page.request("GET", f"picture/{cards['clip.mp4']['id']}/5/small").ok
    broken = page.request("GET", f"picture/{cards['00.png']['id']}/0/screen")
    assert broken.status_code == 422 and "00.png" in broken.text
    page.label("scan.pdf", "a")
    page.label("clip.mp4", "b")
    assert as_lora_reads() == {"scan.pdf": "a", "clip.mp4": "b"}


def test_a_photo_is_shown_upright_and_no_larger_than_needed(serve):
    Path("photos").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (2000, 1000)).save("photos/turned.jpg", exif=exif)
    sizes = [
        Image.open(io.BytesIO(serve().request("GET", f"picture/0/0/{size}").content)).size for size in ("small", "zoom")
    ]
    assert sizes == [(128, 256), (1000, 2000)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('{"image": "photos/00.png", "boxes": [[1, 1, 9, 9]], "labels": ["a"]}', "Label Studio"),
        ('{"question": "Two and two?", "answer": "4"}', "not one question about a picture"),
        ('{"image": "data:image/png;base64,AAAA", "question": "What?"}', "not a file on this disk"),
    ],
)
def test_rows_that_the_page_cannot_show_are_refused(serve, rows, message):
    photos(1)
    Path("rows.jsonl").write_text(rows + "\n")
    with pytest.raises(InputError, match=message):
        serve("rows.jsonl", config={"box_format": "xyxy"} if "boxes" in rows else {})


def test_a_missing_folder_and_a_taken_port_are_named(serve):
    with pytest.raises(InputError, match="photos does not exist"):
        serve()
    photos(1)
    page = serve()
    with pytest.raises(InputError, match="cannot be used"):
        type(page.server)("photos", "other.csv", port=int(page.url.split(":")[2].partition("/")[0]))

"""What the tests of `review` share: pictures, the labels as a spreadsheet has them, and the page's requests."""

import csv
import time
from pathlib import Path

import requests

from mlx_vlmtrain.ingest import ReadOptions, read
from support.colours import SHADES, shade_rows

LABELS = Path("photos-labels.csv")


def photos(count=20, folder="photos"):
    """Returns each picture's class, by its name."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, row in enumerate(shade_rows(range(count))):
        row["images"][0].save(Path(folder, f"{number:02}.png"))
    return {f"{number:02}.png": SHADES[number % 3] for number in range(count)}


def sheet(file=LABELS):
    with open(file, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def save_sheet(rows, file=LABELS, encoding="utf-8", **dialect):
    with open(file, "w", encoding=encoding, newline="") as stream:
        table = csv.DictWriter(stream, list(dict.fromkeys(name for row in rows for name in row)), **dialect)
        table.writeheader()
        table.writerows(rows)


def as_lora_reads(file=LABELS):
    """Returns each picture's answer by its name, from both splits."""
    source = read(file, ReadOptions())
    parts = [source, *filter(None, [source.validation])]
    assert not any(part.bad or any(row.is_unchecked for row in part.rows) for part in parts)
    return {Path(row.images[0].name).name: row.turns[-1].text for part in parts for row in part.rows}


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


class Client:
    """Makes the page's requests, with no browser."""

    def __init__(self, server):
        self.server, self.url, self._http = server, server.url, requests.Session()
        self._http.trust_env = False

    def request(self, method, path, **options):
        return self._http.request(method, self.url + path, **options)

    def reply(self, action, /, view="next", **arguments):
        return self.request("POST", f"api/{action}?view={view}", json=arguments).json()

    def __call__(self, action, /, **arguments):
        reply = self.reply(action, **arguments)
        assert "error" not in reply, reply["error"]
        return reply

    @property
    def state(self):
        return self("next")["state"]

    def cards(self):
        cards = (self("show", id=index)["card"] for index in range(self.state["pictures"]))
        return {card["name"]: card for card in cards}

    def label(self, name, answer="", **more):
        card = self.cards()[name]
        return self("label", ids=[card["id"]], before=card["label"], answer=answer, **more)

    def label_next(self, truth, count):
        cards = []
        for _ in range(count):
            cards.append(card := self("next")["card"])
            self("label", ids=[card["id"]], before="", answer=truth[card["name"]])
        return cards

    def labels(self):
        return {name: card["label"] for name, card in self.cards().items() if card["label"]}

    def train(self):
        self("train")
        until(lambda: "stage" not in self.state["training"])
        assert "error" not in self.state["training"], self.state["training"]
        return self.state

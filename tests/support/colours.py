"""Rows that a tiny model can learn: plain pictures, each with the name of its colour."""

from PIL import Image

from support.rows import row

COLOURS = {"red": (220, 20, 20), "blue": (20, 20, 220)}


def colour_rows(numbers, wrong=()):
    def one(number):
        name, other = list(COLOURS)[:: 1 if number % 2 else -1]
        image = Image.new("RGB", (56, 56), tuple(value + number for value in COLOURS[name]))
        return row([image, "Colour?"], other if number in wrong else name)

    return [one(number) for number in numbers]

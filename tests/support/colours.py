"""Rows that a tiny model can learn: plain pictures, each with the name of its colour."""

from PIL import Image

from support.rows import picture, row

COLOURS = {"red": (220, 20, 20), "blue": (20, 20, 220)}
SHADES = ("red", "green", "blue")


def colour_rows(numbers, wrong=()):
    def one(number):
        name, other = list(COLOURS)[:: 1 if number % 2 else -1]
        image = Image.new("RGB", (56, 56), tuple(value + number for value in COLOURS[name]))
        return row([image, "Colour?"], other if number in wrong else name)

    return [one(number) for number in numbers]


def shade_rows(numbers, classes=3, size=56):
    """Noisy pictures whose class is their strongest primary, which a linear probe of any tower can tell."""

    def one(number):
        tint = Image.new("RGB", (size, size), tuple(255 * (primary == number % classes) for primary in range(3)))
        return row([Image.blend(picture(size, size, number), tint, 0.6), "Colour?"], SHADES[number % classes])

    return [one(number) for number in numbers]

"""An answer's text, piece by piece as its tokens come."""

from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


def pieces(tokens: Iterable[int], tokenizer: Tokenizer) -> Iterator[str]:
    decoder, unread = DecodeStream(), []
    for token in tokens:
        unread.append(token)
        try:
            piece = decoder.step(tokenizer, token)
        except Exception:  # its only error type, for bytes that spoil a character which it has given out already
            piece, decoder = tokenizer.decode(unread, skip_special_tokens=False), DecodeStream([token])
        if piece:
            unread.clear()
            yield piece
    yield tokenizer.decode(unread, skip_special_tokens=False)  # a character that was cut short


def stripped(text: Iterable[str]) -> Iterator[str]:
    """Without the white space at either end of the whole."""
    held, started = "", False
    for piece in text:
        held = held + piece if started else piece.lstrip()
        if shown := held.rstrip():
            yield shown
            held, started = held[len(shown) :], True

from hypothesis import given
from hypothesis import strategies as st
from support.tokenizer import make_tokenizer

from mlx_vlmtrain.api.answering import stripped
from mlx_vlmtrain.data.tokens import pieces

TOKENIZERS = [make_tokenizer(family).backend_tokenizer for family in ("qwen2_vl", "llava")]


@given(text=st.text(" \nred€猫🙂"), cut=st.integers(0, 2), tokenizer=st.sampled_from(TOKENIZERS[:1]))
def test_the_pieces_add_up_to_the_whole_even_if_it_ends_inside_a_character(text, cut, tokenizer):
    tokens = tokenizer.encode(text).ids[: -cut or None]
    assert "".join(stripped(pieces(tokens, tokenizer))) == tokenizer.decode(tokens).strip()


@given(text=st.text(" \nred€猫🙂"))
def test_characters_spelled_as_bytes_come_out_whole(text):
    tokens = TOKENIZERS[1].encode(text, add_special_tokens=False).ids
    assert "".join(stripped(pieces(tokens, TOKENIZERS[1]))) == text.strip()


def test_a_stray_byte_does_not_end_the_stream():
    tokens = [TOKENIZERS[1].token_to_id(token) for token in ("▁red", "<0x0A>", "<0xE2>", "▁blue", "▁dog")]
    assert "".join(pieces(tokens, TOKENIZERS[1])) == "red\n\ufffd blue dog"

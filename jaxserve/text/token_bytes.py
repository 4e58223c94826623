"""The bytes that each token adds to a text."""

import re

import tokenizers

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")

# A byte-level vocabulary spells printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class TokenBytes(dict[int, bytes]):
    """A table that fills itself. An id that the tokenizer lacks, such as padding, has no bytes."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space that opens a text, so each token is decoded after another.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor, skip_special_tokens=False))

    def __missing__(self, token_id: int) -> bytes:
        both = self._tokenizer.decode([*self._anchor, token_id], skip_special_tokens=False)
        text = both[self._anchor_length :]
        data = text.encode()
        if "\N{REPLACEMENT CHARACTER}" in both:  # The token may hold part of a character.
            spelling = self._tokenizer.id_to_token(token_id) or ""
            if match := _BYTE_FALLBACK.fullmatch(spelling):
                data = bytes.fromhex(match[1])
            elif all(character in _BYTE_OF_CHARACTER for character in spelling):
                data = bytes(_BYTE_OF_CHARACTER[character] for character in spelling)
        self[token_id] = data
        return data

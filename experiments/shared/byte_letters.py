"""Byte-level BPE's alphabet. It spells a printable byte as itself, and the others from U+0100 on."""

_UNPRINTABLE = [*range(33), *range(127, 161), 173]
LETTERS = "".join(chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256))

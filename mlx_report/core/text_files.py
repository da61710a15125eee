"""Text files as editors and shells really save them."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    """Text from UTF-8, UTF-16 or UTF-32, with or without a byte order mark, or Windows-1252."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    head = data[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:  # Mostly ASCII, with every other byte zero.
        return data.decode("utf-16-be" if even > odd else "utf-16-le", "replace")
    text = data.decode("utf-8-sig", "replace")
    # A few bad bytes among good non-ASCII characters are damage, not another encoding.
    if "\ufffd" in text.rstrip("\ufffd") and text.replace("\ufffd", "").isascii():
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    return text

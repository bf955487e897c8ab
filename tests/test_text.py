import pytest

from kvforensics.text import aligned, decode, first_few


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_file_decodes_as_it_was_saved(encoding):
    text = "tenant,tokens\nBüro Köln,12\n"
    decoded = decode(text.encode(encoding))
    assert decoded.text == text
    assert decoded.guessed == (encoding in ("utf-16-le", "cp1252"))


def test_valid_utf_8_is_never_taken_for_another_encoding():
    texts = [f"{number * 7919:x},a{word}b,12\n" for number in range(20) for word in ("вт", "\u202eé", "✓—", "█")]
    assert [decode(text.encode()).text for text in texts] == texts


def test_binary_data_is_not_text():
    assert decode(b"PK\x03\x04\0\0\x08\0\x9c") is None


def test_aligned_cells_stay_text():
    rows = [["id", "n"], ["007", "1e3"], ["a\nb", "5"]]
    assert aligned(rows, "<>") == ["id      n", "007   1e3", r"a\nb    5"]


def test_a_long_list_counts_what_it_leaves_out():
    assert first_few(list("abc"), 3) == "a, b, c"
    assert first_few(list("abcde"), 3) == "a, b, c and 2 more"

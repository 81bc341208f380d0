"""With `new_lengths`, `lt.append_kv` adds the tokens after `kv_lengths`, and reports the lengths that result."""

import numpy as np
import pytest
from appends import POSITIONS, Append, random_append

EARLIER = np.array([POSITIONS - 3, 0, 14, 1])


def after_earlier_tokens(memory, form, **options):
    arguments = random_append(form, **options) | {"kv_lengths": EARLIER + 3}
    if form == "paged":
        arguments["page_table"] = np.arange(12).reshape(4, 3)
    return Append(memory, arguments), memory.put(np.full(4, -9, np.int32))


@pytest.mark.parametrize("form", ["contiguous", "paged"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_tokens_follow_the_earlier_ones(memory, form, dtype):
    append, new_lengths = after_earlier_tokens(memory, form, pairs=16)
    earlier = memory.put(EARLIER.astype(dtype))
    append.check(kv_lengths=earlier, new_lengths=new_lengths)
    assert memory.get(new_lengths).tolist() == (EARLIER + 3).tolist()
    assert memory.get(earlier).tolist() == EARLIER.tolist()


@pytest.mark.parametrize("length", [POSITIONS - 2, -1, 2**31 - 1])
def test_length_without_room_is_refused(memory, monkeypatch, length):
    monkeypatch.setenv("LATENTIA_CHECK", "1")
    append, new_lengths = after_earlier_tokens(memory, "paged")
    with pytest.raises(ValueError, match=rf"kv_lengths\[1\] is {length}; it must be from 0 to 45, to leave room"):
        append.launch(kv_lengths=memory.put(np.int32([0, length, 0, 0])), new_lengths=new_lengths)
    append.assert_nothing_written()


@pytest.mark.parametrize(
    ("form", "lengths", "message"),
    [
        ("slots", np.zeros(4, np.int32), "is given with slots"),
        ("packed_paged", np.zeros(4, np.int32), "is given with q_offsets"),
        ("paged", np.zeros(4, np.int64), "has dtype int64"),
        ("paged", np.zeros(3, np.int32), "has shape"),
        ("paged", None, "starts where kv_lengths does"),
    ],
)
def test_bad_new_lengths_are_named(memory, form, lengths, message):
    append = Append(memory, random_append(form))
    with pytest.raises(ValueError, match=f"new_lengths {message}"):
        append.launch(new_lengths=append.placed["kv_lengths"] if lengths is None else memory.put(lengths))
    append.assert_nothing_written()

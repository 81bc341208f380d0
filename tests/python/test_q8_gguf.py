"""Reading GGUF files, whole, split and damaged."""

import gguf
import numpy as np
import pytest
from memory import FP16, assert_same_bits
from q8_cases import random_blocks

import latentia as lt

Type = gguf.GGMLQuantizationType
BLOCKS = {
    "blk.0.attn_q.weight": random_blocks(40, 64),
    "blk.0.attn_k.weight": random_blocks(1, 32),
    "blk.0.ffn_up_exps.weight": random_blocks(3, 17, 96),
}
FIRST, *_, EXPERTS = BLOCKS


def write(path, blocks=BLOCKS, alignment=None, **options):
    """As a model's file has them: a vocabulary, and tensors of several types. Returns the first file."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_token_list([b"<s>", "▁é".encode(), b"\xff\xfe", b""])
    writer.add_tensor("token_embd.weight", np.ones((3, 32), FP16))
    writer.add_tensor("output.weight", np.ones((2, 144), np.uint8), raw_dtype=Type.Q4_K)
    writer.add_tensor("norm.weight", np.ones(34, np.uint8), raw_dtype=Type.Q8_0)
    for name, tensor in blocks.items():
        writer.add_tensor(name, tensor, raw_dtype=Type.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if path.exists() else min(path.parent.iterdir())


def patch(path, name, part, value):
    """Overwrites the first number of a tensor's dimensions (part 3), its type (4) or its offset (5)."""
    reader = gguf.GGUFReader(path, "r+")
    next(tensor for tensor in reader.tensors if tensor.name == name).field.parts[part][0] = value
    reader.data.flush()


def check_reads(path, blocks=BLOCKS):
    assert_same_bits([lt.Q8Matrix.from_gguf(path, name).to_blocks() for name in blocks], blocks.values())


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model.gguf")


@pytest.fixture
def parts(tmp_path):
    write(tmp_path / "model.gguf", split_max_tensors=2, small_first_shard=True)
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_matrices_and_experts(tmp_path, alignment):
    path = write(tmp_path / "modèle 1.bin", alignment=alignment)
    check_reads(str(path))
    assert lt.Q8Matrix.from_gguf(path, EXPERTS).shape == (3, 17, 96)


def test_straight_to_a_device(model, memory):
    w = lt.Q8Matrix.from_gguf(model, EXPERTS, device=memory.blank((1,), FP16))
    assert_same_bits([memory.get(w.to_blocks())], [BLOCKS[EXPERTS]])


def test_path_in_the_home_folder(model, monkeypatch):
    monkeypatch.setenv("HOME", str(model.parent))
    check_reads("~/model.gguf")


def test_file_that_is_replaced_is_read_anew(model):
    check_reads(model)
    other = {FIRST: random_blocks(5, 32)}
    check_reads(write(model, other), other)


def test_any_part_of_a_split_model_serves_for_all(parts):
    assert len(parts) == 4
    for part in parts:
        check_reads(part)


def test_parts_that_are_links_to_other_names(parts, tmp_path):
    """As in Hugging Face's cache."""
    for number, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / f"blob{number}"))
    check_reads(parts[0])


def test_missing_part_matters_only_for_its_own_tensors(parts):
    parts[2].unlink()
    assert lt.Q8Matrix.from_gguf(parts[0], EXPERTS).experts == 3
    with pytest.raises(FileNotFoundError, match=parts[2].name):
        lt.Q8Matrix.from_gguf(parts[0], FIRST)


def test_renamed_part_says_how_to_name_it(parts, tmp_path):
    with pytest.raises(ValueError, match=r"one of 4 parts.*00001-of-00004"):
        lt.Q8Matrix.from_gguf(parts[0].rename(tmp_path / "model.gguf"), FIRST)


def test_missing_tensor_lists_the_near_names_of_every_part(parts):
    with pytest.raises(ValueError, match=r"no tensor named 'blk.0.attn_q'; the nearest names are blk.0.attn_q.weight"):
        lt.Q8Matrix.from_gguf(parts[0], "blk.0.attn_q")
    with pytest.raises(ValueError, match=r"its names begin with token_embd\.weight"):
        lt.Q8Matrix.from_gguf(parts[0], "??")


def test_file_cut_anywhere_is_called_truncated(model, tmp_path):
    reader = gguf.GGUFReader(model)
    whole, last = model.read_bytes(), reader.tensors[-1]
    for size in (*range(1, reader.data_offset, 7), reader.data_offset, last.data_offset + last.n_bytes - 1):
        cut = tmp_path / f"{size}.gguf"
        cut.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"truncated.* {size} bytes"):
            lt.Q8Matrix.from_gguf(cut, FIRST)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("output.weight", "has type Q4_K; it must be Q8_0$"),
        ("token_embd.weight", "has type F16.*quantize"),
        ("norm.weight", r"has shape \[32\]"),
    ],
)
def test_tensor_that_is_no_q8_matrix(model, name, message):
    with pytest.raises(ValueError, match=message):
        lt.Q8Matrix.from_gguf(model, name)


def test_type_newer_than_the_gguf_package_harms_no_other_tensor(model):
    patch(model, "output.weight", 4, 222)
    check_reads(model)
    with pytest.raises(ValueError, match="has type 222"):
        lt.Q8Matrix.from_gguf(model, "output.weight")


def test_columns_that_are_no_multiple_of_32(model):
    patch(model, FIRST, 3, 33)
    with pytest.raises(ValueError, match="has 33 columns"):
        lt.Q8Matrix.from_gguf(model, FIRST)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file.*git-lfs"),
        (b"<!DOCTYPE html>", "not a GGUF file.*html"),
        (b"GGUF\x01\0\0\0" + bytes(16), "version 1"),
    ],
)
def test_file_that_is_no_model(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        lt.Q8Matrix.from_gguf(tmp_path / "model.gguf", FIRST)


def test_big_endian_file(tmp_path):
    with pytest.raises(ValueError, match="big-endian"):
        lt.Q8Matrix.from_gguf(write(tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG), FIRST)


def test_path_that_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        lt.Q8Matrix.from_gguf(tmp_path / "absent.gguf", FIRST)
    with pytest.raises(IsADirectoryError):
        lt.Q8Matrix.from_gguf(tmp_path, FIRST)


def test_name_that_two_tensors_have_is_not_read(model):
    model.write_bytes(model.read_bytes().replace(b"attn_k", b"attn_q"))
    with pytest.raises(ValueError, match=f"two tensors are named {FIRST}"):
        lt.Q8Matrix.from_gguf(model, FIRST)


def test_offset_off_the_alignment_is_not_read(tmp_path):
    path = write(tmp_path / "model.gguf")
    patch(path, FIRST, 5, 34)
    with pytest.raises(ValueError, match=f"{FIRST} has the offset 34, which is no multiple of 32"):
        lt.Q8Matrix.from_gguf(path, FIRST)

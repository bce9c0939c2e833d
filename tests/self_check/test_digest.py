"""The digest of a batch covers every byte, and copies a bounded amount from the device without waiting for it."""

import numpy
import pytest
import torch

from accelerate_fsdp2_ext.tensors import summaries
from accelerate_fsdp2_ext.tensors.digest import Digest
from tests.simulated.accelerator import TYPE
from tests.support.ranks import SIMULATED_DEVICE, run_ranks

pytestmark = pytest.mark.core


def test_large_batch_pins_bounded_memory_without_synchronizing():
    def run():
        module = torch.get_device_module(TYPE)
        batch = {"video": torch.rand(8, 3, 224, 224, device=TYPE), "images": list(torch.rand(32, 2**14, device=TYPE))}
        synchronization_count = module.synchronizations()
        digest = Digest(batch)
        assert module.pinned_bytes() <= 2**18 + 8 * 33
        assert module.pageable_bytes() == 0
        assert module.synchronizations() == synchronization_count
        expected = Digest(batch).text()
        batch["video"][5, 1, 100, 7] += 1
        assert digest.text() == expected != Digest(batch).text()

    run_ranks(run, 1, SIMULATED_DEVICE).assert_succeeded()


def test_large_device_tensor_is_hashed_by_all_its_values_and_not_its_layout(devices):
    def check_dtype(dtype):
        tensor = torch.randint(1, 100, (5, 3, 151, 149)).to(devices.type, dtype)
        unaligned = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
        layouts = [tensor, unaligned, tensor.contiguous(memory_format=torch.channels_last)]
        assert len({Digest(layout).text() for layout in layouts}) == 1
        variants = [tensor]
        for index in (0, tensor.numel() // 2, -1):
            variants.append(tensor.clone())
            variants[-1].view(-1)[index] = 0
        if dtype != torch.bool:
            variants += [tensor.flip(0), tensor.flip(-1)]
        if dtype.is_floating_point:
            variants.append(-tensor)
        assert len({Digest(variant).text() for variant in variants}) == len(variants)

    def run():
        summaries._BLOCK = 2**15  # several blocks for each tensor
        for dtype in (torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64):
            check_dtype(dtype)
        unaligned_rows = torch.randint(100, (2**19 + 1,), dtype=torch.uint8, device=devices.type)[1:]
        assert Digest(unaligned_rows).text() == Digest(unaligned_rows.clone()).text()

    run_ranks(run, 1, devices.env).assert_succeeded()


def test_digest_distinguishes_supported_values_and_names_skipped_types():
    class Image(torch.Tensor):
        pass

    array = numpy.arange(6).reshape(2, 3)
    values = [torch.zeros(2).as_subclass(Image), torch.ones(2).as_subclass(Image), array, array.reshape(3, 2), array.T]
    values += [numpy.zeros((0, 2)), numpy.str_(""), numpy.datetime64("2020"), b"a", bytearray(b"b"), [1, 23], [12, 3]]
    digests = [Digest(value) for value in values]
    assert len({digest.text() for digest in digests}) == len(values)
    assert not any(digest.skipped_types for digest in digests)
    assert Digest({"a": [range(2)], "b": torch.eye(2).to_sparse()}).skipped_types == {"range", "Tensor"}

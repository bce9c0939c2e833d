"""Host memory that a load allocates is advised for huge pages."""

import re
from pathlib import Path

import pytest
import torch

from accelerate_fsdp2_ext.state.model import materialize
from accelerate_fsdp2_ext.tensors.pages import prefault_pages


def get_mapping_flags(address):
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    for start, end, flags in re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL):
        if int(start, 16) <= address < int(end, 16):
            return flags.split()
    raise AssertionError(f"address {address:#x} is not mapped")


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs transparent huge pages")
def test_materialized_parameters_request_huge_pages():
    model = torch.nn.Linear(4096, 4096, device="meta")
    materialize(model.modules(), model.parameters())
    assert "hg" in get_mapping_flags(model.weight.data_ptr())


def test_prefaulting_changes_no_value():
    values = torch.rand(2**20)
    expected = values.clone()
    prefault_pages([values[1:], values[:5], values[::2], torch.empty(0), torch.empty(3, device="meta")])
    assert torch.equal(values, expected)

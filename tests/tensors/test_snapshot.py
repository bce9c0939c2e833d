"""The copies for a background save."""

import torch
from hypothesis import strategies as st

from accelerate_fsdp2_ext.tensors import host
from accelerate_fsdp2_ext.tensors.snapshot import Snapshot
from accelerate_fsdp2_ext.tensors.staging import Stager
from tests.support.compare import frozen
from tests.support.draws import examples
from tests.support.ranks import run_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64]
SHAPES = [(), (1,), (3,), (5, 7), (2, 3, 4, 5), (700,)]
KINDS = [torch.Tensor, torch.Tensor, type("One", (torch.Tensor,), {}), type("Other", (torch.Tensor,), {})]
# The dtype, the shape, whether it is on the host, and how many tensors are like that.
GROUPS = st.tuples(st.sampled_from(DTYPES), st.sampled_from(SHAPES), st.booleans(), st.integers(1, 12))


def any_bits(dtype, shape, place, number):
    """NaNs of all kinds included. Some are transposed, and some on the host are of a subclass."""
    is_transposed = number % 3 == 0
    noise = torch.randint(256, (torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    tensor = noise.view(shape[::-1] if is_transposed else shape).to(place)
    tensor = tensor.permute(tuple(reversed(range(len(shape))))) if is_transposed else tensor
    return tensor.as_subclass(KINDS[number % len(KINDS)]) if place == "cpu" else tensor


def whole(copy):
    return copy.joined() if isinstance(copy, host.SplitCopy) else copy


def test_every_copy_has_the_bits_of_its_tensor(devices):
    def run():
        reused = Snapshot()
        torch.manual_seed(0)
        for groups in examples(st.lists(GROUPS, max_size=5), 60):
            layouts = [(dtype, shape, "cpu" if is_host else devices.type) for dtype, shape, is_host, _ in groups]
            mixed = [layouts[at] for turn in range(12) for at, group in enumerate(groups) if turn < group[-1]]
            for _ in range(2):
                tensors = [any_bits(*layout, number) for number, layout in enumerate(mixed)]
                with torch.autocast("cpu"), Stager() as stager:
                    copies = stager.stage(tensors, reused)
                assert frozen(list(map(whole, copies))) == frozen(tensors), groups

    run_ranks(run, 1, devices.env).assert_succeeded()

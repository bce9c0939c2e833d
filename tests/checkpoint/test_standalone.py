"""The public engine, on state that accelerate did not wrap."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import accelerate_fsdp2_ext as ext
from tests.support.compare import assert_same, bits, frozen
from tests.support.draws import examples
from tests.support.ranks import BACKGROUND, error_of, mesh, rank, run_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.int64, torch.bool, torch.complex64]


def filled(shape, dtype, seed):
    numbers = torch.randint(100, shape, generator=torch.Generator().manual_seed(seed))
    return numbers % 2 == 0 if dtype is torch.bool else numbers.to(dtype)


@st.composite
def layouts(draw, ndim):
    mesh_shape = draw(st.sampled_from([(4,), (2, 2), (1, 4)]))
    choices = st.sampled_from([Replicate(), *map(Shard, range(ndim))])
    placements = [draw(choices) for _ in mesh_shape]
    if ndim and len(mesh_shape) == 2 and draw(st.booleans()):
        placements[0] = _StridedShard(draw(st.integers(0, ndim - 1)), split_factor=2)
    return mesh_shape, placements


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(0, 9), max_size=3))
    return shape, draw(st.sampled_from(DTYPES)), draw(layouts(len(shape))), draw(layouts(len(shape)))


def local_part(whole, its_mesh, placements):
    for placement, parts, part in zip(placements, its_mesh.shape, its_mesh.get_coordinate(), strict=True):
        if not placement.is_replicate():
            whole = placement._split_tensor(whole, parts, with_padding=False)[0][part]
    return whole.clone()


def sharded(whole, its_mesh, placements):
    return DTensor.from_local(
        local_part(whole, its_mesh, placements), its_mesh, placements, shape=whole.shape, stride=whole.stride()
    )


@pytest.mark.parametrize("budget", ["256MiB", "256"])
def test_any_shape_and_dtype_goes_from_any_mesh_to_any_other(tmp_path, budget):
    drawn = examples(cases(), 150)
    wholes = {str(number): filled(shape, dtype, number) for number, (shape, dtype, *_) in enumerate(drawn)}

    def run():
        meshes = {shape: mesh(*shape) for shape in [(4,), (2, 2), (1, 4)]}

        def state(side, source):
            return {
                key: sharded(source(whole), meshes[case[side][0]], case[side][1])
                for (key, whole), case in zip(wholes.items(), drawn, strict=True)
            }

        def locals_of(state):
            return bits({key: value.to_local().flatten() for key, value in state.items()})

        ext.save_checkpoint(state(2, torch.clone), tmp_path / "saved")
        loaded = ext.load_checkpoint(state(3, torch.zeros_like), tmp_path / "saved")
        assert_same(locals_of(state(3, torch.clone)), locals_of(loaded))

    assert run_ranks(run, 4, {"FSDP2_EXT_MEMORY_BUDGET": budget}, group=True).values == [None] * 4
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "merged.pt")
    assert_same(bits(wholes), bits(torch.load(tmp_path / "merged.pt")))


def nested(seed, its_mesh):
    weight = distribute_tensor(filled((5, 3), torch.float32, seed), its_mesh, [Shard(0)])
    return {
        "weight": weight,
        "tied": weight,
        "layers": [{"bias": filled((2, 3), torch.int64, seed).t()}, (filled((), torch.float32, seed), seed)],
        "values": {"step": seed, 3: (seed, None), "name": f"run {seed}", "rate": [0.1 * seed, float("inf")]},
    }


@pytest.mark.core
def test_nested_state_and_torch_dcp_both_ways(tmp_path):
    def without_tuples(state):
        return {**state, "layers": state["layers"][:1], "values": {"step": state["values"]["step"]}}

    def run():
        line = mesh(2)
        ext.save_checkpoint(nested(1, line), tmp_path / "ours")
        target = nested(2, line)
        weight = target["weight"]
        assert ext.load_checkpoint(target, tmp_path / "ours") is target and target["weight"] is weight
        assert_same(frozen(nested(1, line)), frozen(target))

        expected, target = without_tuples(nested(1, line)), without_tuples(nested(2, line))
        dcp.load(target, checkpoint_id=tmp_path / "ours")
        assert_same(frozen(expected), frozen(target))
        dcp.save(expected, checkpoint_id=tmp_path / "theirs")
        assert_same(frozen(expected), frozen(ext.load_checkpoint(without_tuples(nested(2, line)), tmp_path / "theirs")))

        partial = {"weight": nested(2, line)["weight"], "new": 1}
        message = error_of(ext.load_checkpoint, partial, tmp_path / "ours")
        assert "Missing: new" in message and "Surplus: tied, layers, values" in message
        assert_same(frozen(nested(2, line)["weight"]), frozen(partial["weight"]))
        ext.load_checkpoint(partial, tmp_path / "ours", strict=False)
        assert_same(frozen({"weight": expected["weight"], "new": 1}), frozen(partial))

    assert run_ranks(run, group=True).values == [None, None]


def test_ranks_with_different_keys_as_in_a_pipeline(tmp_path):
    def stage(number, seed):
        return {"layers": {str(number): filled((3,), torch.float32, seed + number)}, "step": seed}

    def run():
        ext.save_checkpoint(stage(rank(), 1), tmp_path)
        assert_same(frozen(stage(rank(), 1)), frozen(ext.load_checkpoint(stage(rank(), 5), tmp_path)))

    assert run_ranks(run, group=True).values == [None, None]
    whole = ext.load_checkpoint({"layers": {"0": torch.zeros(3), "1": torch.zeros(3)}, "step": 0}, tmp_path)
    assert_same(frozen({"layers": stage(0, 1)["layers"] | stage(1, 1)["layers"], "step": 1}), frozen(whole))


def test_megatron_fsdp_uneven_dtensors(tmp_path):
    from megatron_fsdp.uneven_dtensor import preprocess_state_dict_for_uneven_dtensor

    whole = filled((10, 3), torch.float32, 0)

    def uneven(source, rows):
        local = source.split(rows)[rank()].clone()
        return {
            "w": DTensor.from_local(
                local, mesh(dist.get_world_size()), [Shard(0)], shape=source.shape, stride=source.stride()
            )
        }

    def save():
        message = error_of(ext.save_checkpoint, uneven(whole, [7, 0, 3]), tmp_path)
        ext.save_checkpoint(preprocess_state_dict_for_uneven_dtensor(uneven(whole, [7, 0, 3])), tmp_path)
        return message

    def load():
        state = preprocess_state_dict_for_uneven_dtensor(uneven(torch.zeros(10, 3), [1, 9]))
        return ext.load_checkpoint(state, tmp_path)["w"].to_local().tolist()

    assert all("__create_chunk_list__" in message for message in run_ranks(save, 3, group=True).values)
    assert run_ranks(load, group=True).values == [whole[:1].tolist(), whole[1:].tolist()]


def test_state_that_cannot_be_saved_faithfully_is_refused(tmp_path):
    def run():
        lonely = distribute_tensor(torch.ones(4), mesh(2), [Shard(0)])
        states = [
            {"w": lonely} if rank() else {},
            {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}},
            {"m": torch.ones(1, device="meta")},
        ]
        return [error_of(ext.save_checkpoint, state, tmp_path / "state") for state in states]

    missing, clash, meta = run_ranks(run, group=True).values[0]
    assert "Cannot save w" in missing and "Cannot save a.b" in clash and "meta" in meta
    assert not list(tmp_path.iterdir())


def test_tensors_can_still_be_resized_after_a_save_and_a_load(tmp_path):
    saved, loaded = torch.ones(3), torch.zeros(3)
    ext.save_checkpoint({"observed": saved}, tmp_path)
    ext.load_checkpoint({"observed": loaded}, tmp_path)
    assert saved.resize_(100)[:3].tolist() == loaded.resize_(100)[:3].tolist() == [1, 1, 1]


@pytest.mark.parametrize("operation", [ext.save_checkpoint, ext.load_checkpoint])
def test_a_tensor_whose_memory_was_freed_is_refused(tmp_path, operation):
    ext.save_checkpoint({"offloaded": torch.ones(8)}, tmp_path)
    freed = torch.ones(16)[8:]
    freed.untyped_storage().resize_(0)
    message = error_of(operation, {"offloaded": freed}, tmp_path)
    assert "offloaded has had its memory freed" in message
    assert ext.load_checkpoint({"offloaded": torch.zeros(8)}, tmp_path)["offloaded"].all()


def test_a_background_save_names_a_tensor_whose_memory_was_freed_since_the_last(tmp_path):
    def run():
        state = {"kept": torch.ones(8), "empty": torch.ones(0), "offloaded": torch.ones(16)[8:]}
        ext.save_checkpoint(state, tmp_path)
        if rank() == 1:
            state["offloaded"].untyped_storage().resize_(0)
        ext.save_checkpoint(state, tmp_path)

    run_ranks(run, env=BACKGROUND, group=True).assert_all_raise("offloaded has had its memory freed")
    assert ext.load_checkpoint({"offloaded": torch.zeros(8)}, tmp_path, strict=False)["offloaded"].all()


def test_damage_is_found_and_a_save_on_fewer_ranks_leaves_no_stale_shards(tmp_path):
    run_ranks(lambda: ext.save_checkpoint({"w": torch.ones(900)}, tmp_path), group=True).assert_succeeded()
    ext.save_checkpoint({"w": torch.ones(900)}, tmp_path)
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes().replace(b"\x80\x3f", b"\x80\x40", 1))
    state = {"w": torch.zeros(900)}
    assert data.name in error_of(ext.load_checkpoint, state, tmp_path) and not state["w"].any()

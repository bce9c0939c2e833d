"""The rounds of an exchange, as each rank works them out for itself."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_fsdp2_ext.tensors import messages


@st.composite
def exchanges(draw):
    """The budget, the world size, and the pieces of each pair: any number, of any size up to several messages."""
    budget, size = (
        draw(st.sampled_from([2**10, 2**19, 3_000_001, 2**26, 2**27, 2**28, 2**32])),
        draw(st.integers(2, 12)),
    )
    random, scale = draw(st.randoms(use_true_random=True)), min(max(budget // 8, 2**16), 2**23)
    senders, receivers = (draw(st.just(range(size)) | st.sets(st.integers(0, size - 1))) for _ in range(2))

    def piece():
        dtype, columns = random.choice([torch.uint8, torch.bfloat16, torch.float64]), random.choice([1, 7, 1000])
        nbytes = random.choice([0, 100, scale // 3, scale, 3 * scale]) * random.random()
        return torch.empty(int(nbytes) // dtype.itemsize // columns, columns, device="meta"), dtype

    pairs = [(sender, receiver) for sender in senders for receiver in receivers if sender != receiver]
    return budget, size, {pair: [piece() for _ in range(random.randrange(4))] for pair in pairs}


def groups_of(rank, budget, size, pairs):
    own = {pair: pieces for pair, pieces in pairs.items() if rank in pair}
    return [[(pair, message.nbytes) for pair, message in group] for group in messages.rounds(own, size, budget)]


@given(exchanges())
def test_both_ends_put_each_message_into_the_same_round_of_bounded_size(exchange):
    budget, size, pairs = exchange
    waiting = {rank: groups_of(rank, *exchange) for rank in range(size)}
    for rank, groups in waiting.items():
        assert all(sum(nbytes for _, nbytes in group) <= 0.38 * max(budget, 2**19) for group in groups)
        sent = sum(nbytes for group in groups for (sender, _), nbytes in group if sender == rank)
        owed = [data.numel() * dtype.itemsize for pair in pairs if pair[0] == rank for data, dtype in pairs[pair]]
        assert sent >= sum(owed)

    # A rank's next group can run only with the next groups of all its peers, which must have the same messages.
    while any(waiting.values()):
        ready = {rank: groups[0] for rank, groups in waiting.items() if groups}
        while stuck := [
            rank
            for rank, group in ready.items()
            if any(message not in ready.get(end, ()) for message in group for end in message[0])
        ]:
            del ready[stuck[0]]
        assert ready, "no round can run"
        for rank in ready:
            del waiting[rank][0]


def test_a_round_has_several_peers_where_the_budget_allows():
    pairs = {(0, peer): [(torch.empty(2**24, device="meta"), torch.uint8)] for peer in range(1, 9)}
    assert [len(group) for group in groups_of(0, 2**28, 9, pairs)] == [4] * 4

"""The buckets of the weight sync, between two threads over gloo."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from workers.ranks import Ranks, open_store
from workers.rollout.weight_sync import WeightSyncGroup, WeightSyncMember


@pytest.mark.parametrize(("bucket_bytes", "buckets"), [(1, 5), (40, 3), (2**20, 1)])
def test_weights_of_odd_sizes_and_mixed_precisions_arrive_as_sent(monkeypatch, bucket_bytes, buckets):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = open_store("127.0.0.1")
    sent = {
        "odd": torch.randn(3).bfloat16(),
        "after an odd one": torch.randn(2, 3),
        "transposed": torch.randn(5, 7).bfloat16().T,
        "scalar": torch.tensor(7),
        "flags": torch.tensor([True, False, True]),
    }

    def join(rank):
        return WeightSyncGroup(
            WeightSyncMember(Ranks(rank, 2), ("127.0.0.1", store.port), 30), torch.device("cpu")
        )

    with ThreadPoolExecutor(1) as other:
        arriving = other.submit(lambda: dict(join(1).receive()))
        sender = join(0)
        sender.send(sent.items(), bucket_bytes)
        received = arriving.result()
    torch.testing.assert_close(received, sent, atol=0, rtol=0)
    assert len({weight.untyped_storage().data_ptr() for weight in received.values()}) == buckets

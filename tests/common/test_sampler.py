import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.data import StepLoader, StepSampler
from common.errors import UserError
from common.seeds import Stream, generator

from .toy import Points


@given(
    st.integers(1, 200), st.sampled_from([1, 2, 3, 4]), st.sampled_from([1, 2]), st.integers(0, 30)
)
def test_a_steps_batch_is_the_same_for_any_ranks_and_any_start(size, ranks, accumulate, step):
    alone = list(StepSampler(size, 24).micro_batches(0, step + 1))[-1]
    shares = [
        StepSampler(size, 24, accumulate=accumulate, rank=rank, ranks=ranks).micro_batches(
            step, step + 1
        )
        for rank in range(ranks)
    ]
    assert [slot for parts in zip(*shares, strict=True) for part in parts for slot in part] == alone


def test_an_epoch_takes_each_sample_at_most_once_in_a_new_order():
    def indices(seed):
        batches = StepSampler(100, 24, seed=seed).micro_batches(0, 8)
        return np.array([[index for _, _, index in batch] for batch in batches]).reshape(2, 96)

    first, second = indices(seed=0)
    assert len(set(first)) == len(set(second)) == 96
    assert (first != second).any()
    assert (first != indices(seed=1)[0]).any()


def test_a_small_set_is_repeated_evenly_with_new_augmentation():
    loader = StepLoader(Points(3), StepSampler(3, 24), torch.device("cpu"), workers=0)
    [[(points, labels)]] = loader.steps(0, 1)
    assert labels.bincount().tolist() == [8, 8, 8]
    assert len(points.unique(dim=0)) == 24


def test_loading_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    list(StepLoader(Points(50), StepSampler(50, 24), torch.device("cpu"), workers=1).steps(0, 3))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_batch_that_cannot_be_shared_names_the_nearest_sizes():
    with pytest.raises(UserError, match=r"--batch-size 50 .* such as 48 or 54"):
        StepSampler(100, 50, ranks=3, accumulate=2)


@given(st.integers(0, 9) | st.integers(0, 2**70), st.lists(st.integers(0, 2**33), max_size=3))
def test_a_generator_is_numpys_for_that_seed_and_position(seed, position):
    expected = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(2, *position)))
    assert generator(seed, Stream.SAMPLE, *position).random() == expected.random()

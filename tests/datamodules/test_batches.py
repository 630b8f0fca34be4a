from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from datamodules.batches import ImageDataset, ShardSampler


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 5), st.integers(1, 16), st.booleans())
def test_ranks_take_equal_steps_and_load_each_image_once(
    image_count, batch_size, world_size, chunk_size, is_shuffled
):
    rows, get_seed = list(range(image_count)), (lambda epoch: epoch) if is_shuffled else None
    loaders = [
        DataLoader(
            ImageDataset(rows),
            batch_size=None,
            sampler=ShardSampler(rows, batch_size, rank, world_size, chunk_size, get_seed),
        )
        for rank in range(world_size)
    ]
    batches = [batch for step in zip(*loaders, strict=True) for batch in step]
    loaded_rows = [row for batch in batches for row in batch.rows]
    assert (sorted(loaded_rows) if is_shuffled else loaded_rows) == rows
    assert all(list(batch.rows) == batch.stimuli for batch in batches)

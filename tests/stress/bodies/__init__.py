"""Operations on blocks in every dtype, under `shard.shard_map` and `shard.vmap`."""

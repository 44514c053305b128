"""Each operation alone under `shard.jit`, in every dtype, against one device."""

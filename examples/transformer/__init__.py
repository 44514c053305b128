"""Real language models, tensor-parallel on any number of devices: `python -m examples.transformer`."""

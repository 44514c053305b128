"""Language models, tensor-parallel on any devices: `python -m examples.transformer`."""

"""The feature store: shards and their index, content hashes, and stored features as tensors."""

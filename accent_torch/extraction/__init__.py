"""From rows to a filled store: batches from the decoders, a step on the device, and the writing."""

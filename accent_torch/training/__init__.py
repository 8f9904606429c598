"""Lightning: the command line's trainer, extraction as a predict loop, and fine-tuning."""

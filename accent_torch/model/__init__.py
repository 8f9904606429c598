"""A front end and a head as one classifier: fitting, calibration, fusion and checkpoints."""

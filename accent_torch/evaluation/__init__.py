"""Speaker splits, metrics and the files that report them."""

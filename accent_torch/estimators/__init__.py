"""General-purpose estimators on plain tensors. They know nothing of accents."""

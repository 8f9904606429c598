"""Pure tensor functions, and thin modules that hold their constants."""

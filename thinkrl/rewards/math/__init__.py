"""The `math` reward: reading final answers, and comparing them symbolically."""

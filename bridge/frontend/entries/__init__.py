"""The ways by which Paddle runs a program. Each module's `install` hooks one of them."""

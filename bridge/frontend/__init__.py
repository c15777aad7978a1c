"""The only code that knows Paddle: its hooks, its programs, and the engine op inside them."""

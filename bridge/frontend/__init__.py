"""The frontend is the only code that imports Paddle. It brings Paddle's work to the compiler."""

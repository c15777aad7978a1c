"""The runtime compiles segments, and keeps them ready to run whatever inputs arrive."""

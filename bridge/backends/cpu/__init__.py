"""The CPU backend has a module for each of its kernels. `backend.py` lists them by priority."""

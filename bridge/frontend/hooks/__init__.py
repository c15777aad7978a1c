"""The hooks patch Paddle at start-up, so that its entry points lead to the bridge.

A hook is a module with three names, and `install.py` lists them all:

- `install()` patches Paddle. The patches pass straight through while the bridge is off.
- `NEEDS` lists the groups of `interop/internals.py` that the hook and the code behind it use.
- `LOSS` says what the user goes without if this Paddle lacks one of those names.

Hooks read the current settings and pass them down. They import the compiler only when it is first
needed, because that takes a moment.
"""

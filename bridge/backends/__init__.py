"""A backend says what each of a device's kernels supports, and how its loops are compiled."""

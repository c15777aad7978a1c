"""What the bridge tells the user about its work."""

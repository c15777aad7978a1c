"""These are the frontend's means of reaching into Paddle, which every entry point shares."""

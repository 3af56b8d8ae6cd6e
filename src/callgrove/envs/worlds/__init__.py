"""Other people's browser, embodied and terminal tasks, as rollouts."""

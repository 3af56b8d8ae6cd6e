"""Train an existing agent that is a program. It is confined, and reaches only the model."""

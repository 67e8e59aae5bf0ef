"""What the commands do. Their arguments and printing are in cli/."""

MAX_TOKENS = 8192  # the largest batch that is tuned, and that `bench` times by default

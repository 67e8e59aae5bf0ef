"""What the commands do. Their arguments and printing are in cli/."""

"""A checkpoint on disk: its files, their headers, and the one description made from them."""

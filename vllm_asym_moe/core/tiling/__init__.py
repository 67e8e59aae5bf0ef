"""Which kernel and tiles serve a layer on a GPU."""

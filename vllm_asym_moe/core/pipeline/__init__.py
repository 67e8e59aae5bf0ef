"""The Triton path: the launches that make up a layer, and the memory between them."""

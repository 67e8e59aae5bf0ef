"""Convert an int4 compressed-tensors checkpoint to AutoAWQ's GEMM format."""

"""What only a real GPU can show. tests/kernels runs on one too."""

"""Figures from compiled code: ours, and that of the kernel that vLLM runs on ROCm."""

"""The engine's device, on CUDA. Plans and their scheduling are the same as for host memory."""

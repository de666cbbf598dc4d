"""This package holds hand-written gradients and device-specific paths, each beside the plain formula that it equals."""

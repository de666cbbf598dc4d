"""Hand-written gradients and device paths, each beside the plain formula that it equals."""

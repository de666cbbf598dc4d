"""What a sampled answer is worth: built-in scores, users' functions and reward models."""

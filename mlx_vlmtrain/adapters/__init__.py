"""What is trained, and the files that hold it."""

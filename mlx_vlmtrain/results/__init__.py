"""Defines the rows of the files that `predict` and `audit` write, and finds what people have corrected in them."""

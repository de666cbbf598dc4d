"""The rows of the files that `predict` and `audit` write, which people then correct."""

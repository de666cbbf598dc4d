"""The public classes and functions. They check their arguments, and hand the work down."""

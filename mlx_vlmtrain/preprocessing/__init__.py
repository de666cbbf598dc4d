"""From conversations to checked examples, divided into those that train and those that validate."""

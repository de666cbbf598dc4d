"""Learning from the model's own answers: sample them, score them, and hand them to the learner."""

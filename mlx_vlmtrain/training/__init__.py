"""Trains a model. Read it in this order:

- setup.py builds a `Run`: everything that is decided before the weights load.
- loop.py is the loop: take a batch, compute its gradients, apply them, validate, and save.
- batch_source.py gives the loop its batches from a dataset, and rl/ gives it rollouts that rewards/ scores.
- learner.py computes gradients over micro-batches and ranks. The losses themselves are in ../objectives/.
- lifecycle.py surrounds the loop: it locks the run's folder, resumes from a checkpoint, and records how the run ended.
"""

"""This package is --auto, which chooses a run's settings by short trials and then leaves the rest to a plain run.

Read it in this order:

1. `choices`: each setting in turn, with the evidence that moves it. `picture_size` has the first of them.
2. `trials`: a short run on part of the training rows, scored on the other part.
3. `search`: the settings so far, and those trials that `budget` allows of the runs that `candidates` builds.
4. `lifecycle`: the run's folder keeps each result, so that a killed search continues.
"""

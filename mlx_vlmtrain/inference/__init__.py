"""Runs the model with no gradient, for validation, rollouts, `generate`, `predict`, `evaluate` and `audit` alike.

- engine.py has the one forward loop, and is the way into the sampler.
- sampler.py draws tokens for many prompts at once, with prefill.py and kv_cache.py.
- planning.py says how much fits in memory at a time, through the splitter that training uses too.
- generator.py turns questions into answers, within any constraints.py, and by the settings of decoding.py.
- resumable.py keeps results across a kill.
"""

"""Makes the batches of GRPO and PPO. rollouts.py samples answers and scores them, as plan.py has settled."""

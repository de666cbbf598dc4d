"""How near an answer is to the truth. Evaluation reports these, and rewards are made of them."""

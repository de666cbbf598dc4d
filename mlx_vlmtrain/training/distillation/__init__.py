"""Gets what the loss of objectives/distill.py needs from a teacher.

teacher.py     describes the teacher, and what it is asked about a row
plan.py        settles all that a run asks of it, with no weights
answering.py   runs it, first and alone
store.py       keeps its answers and probabilities, for this run and for other students
targets.py     turns them into the student's examples
on_policy.py   has it judge the student's own samples, during training
"""

format_version: 1
model: model
dataset: data/captions.csv
columns: {answer: colour}
prompt: What colour is this?
learning-rate: 1e-2
iters: 3
no_cache: true
target_modules: [q_proj, v_proj]
report_rows: 0

"""All presentation: the summary, report.html, notebook displays, the progress bar, TensorBoard and wandb."""

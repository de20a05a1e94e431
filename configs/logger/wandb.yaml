# Any other option of Lightning's WandbLogger may be added, as in +logger.group=NAME.
kind: wandb
project: captioner
entity: null
mode: null  # offline keeps the log in the run directory, for `wandb sync`

# A pretrained vision-language model, for experiment=vlm. See docs/vlm.md.
name: HuggingFaceTB/SmolVLM-256M-Instruct  # a hub repository or a directory
revision: auto  # a commit, branch or tag; the run records the commit
prompt: null  # default: the model family's. {prompt} in it stands for the image's cell of data.prompt_column
resolution: null  # of a tile's side in pixels; default: the model's own
tiles: 1  # the most tiles along an image's longer side
train_vision: false  # also train the vision tower, from augmented pixels
activation_checkpointing: false  # recompute activations in the backward pass, to save memory
fast_path: true  # store the tower's output and share each image's prefix, where the architecture allows it

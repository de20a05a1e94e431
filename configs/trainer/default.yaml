# The keys have the names and meanings of Lightning's Trainer. docs/configuration.md notes where they differ.
accelerator: auto  # a GPU if there is one
devices: 1  # processes on each node
num_nodes: 1
strategy: auto  # DDP with more than one process; or ddp, ddp_find_unused_parameters_false, fsdp, single_device
precision: auto  # bf16-mixed where the hardware is fast at it, else 32-true; 16-mixed for a GPU without bf16
deterministic: null  # default: true on a CPU
compile: false  # torch.compile for the recurrent cells and attention; needs a C++ compiler
cuda_graphs: false  # on a GPU, replay each loss and its gradients from a CUDA graph

max_epochs: auto  # auto_epochs, unless max_steps is set
auto_epochs: 10  # the number of epochs under max_epochs=auto
min_steps: 400  # with max_epochs=auto, an epoch repeats a small dataset until the run has this many steps
max_steps: -1
max_time: null
fast_dev_run: false
limit_train_batches: null
limit_val_batches: null
val_check_interval: null
check_val_every_n_epoch: 1

accumulate_grad_batches: 1
gradient_clip_val: 1.0
gradient_clip_algorithm: norm

log_every_n_steps: 20
enable_progress_bar: true
enable_model_summary: false
detect_anomaly: false
profiler: null

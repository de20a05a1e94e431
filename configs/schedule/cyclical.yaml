cycle_epochs: 1.0  # each cycle decays the learning rate by `final`; snapshots.every_n_epochs should be a multiple

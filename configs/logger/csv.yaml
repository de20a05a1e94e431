# Lightning's own CSV layout, in RUN/csv/version_N. RUN/metrics.csv and RUN/tensorboard are written with any logger.
kind: pytorch_lightning.loggers.CSVLogger
name: csv

# Disables the aligner.
kind: none

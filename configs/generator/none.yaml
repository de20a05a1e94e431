# Disables the generator.
kind: none

"""The entry point of `python -m captioner`, which `torchrun -m` requires."""

from captioner.cli import main

main()

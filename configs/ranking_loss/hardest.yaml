# A hinge loss on the hardest negative sample.
kind: hardest
margin: 1.0

normalise: true  # cosine similarities, averaged over the words; Karpathy and Fei-Fei sum dot products
scale: 8.0  # multiplies every word-region dot product
# These keys affect the box that is selected for a phrase, and not the score.
phrase_beta: 0.1  # the MRF's beta when a sentence is split into phrases
rank_prior: 0.0  # favours earlier boxes, which are a detector's most confident
area_prior: 0.0  # favours larger boxes if positive, and smaller ones if negative

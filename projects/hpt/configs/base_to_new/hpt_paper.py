# Follows the paper's equations. Its results come from the reference implementation, as in hpt.py.
_base_ = 'hpt.py'

model = dict(text_encoder=dict(as_paper=True), head=dict(average='probabilities'))

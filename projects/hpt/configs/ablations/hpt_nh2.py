# Figure 3: N_h = 2.
_base_ = '../base_to_new/hpt.py'

model = dict(text_encoder=dict(num_descriptions=2))

# Table 4, row 1.
_base_ = '../base_to_new/hpt.py'

model = dict(text_encoder=dict(high_level=False, low_level=[]))

# Table 4, row 2, which is also Table 5, row 1.
_base_ = '../base_to_new/hpt.py'

model = dict(text_encoder=dict(low_level=[]))

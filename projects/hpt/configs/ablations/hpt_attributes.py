# Table 5, row 3.
_base_ = '../base_to_new/hpt.py'

model = dict(text_encoder=dict(low_level=['attributes']))
